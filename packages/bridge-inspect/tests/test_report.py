import json
import math
import re
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from bridge.errors import CheckpointError, NonFiniteError
from bridge.inspect.report import curves, pictures, replies, tables, write_report
from bridge.inspect.report.run import read_runs
from bridge.inspect.report.suspects import find_spread, find_suspects
from bridge.training.callbacks import Callback
from harness.docs import run_bridge
from harness.faults import NanInBackward
from harness.inspection import inspected, sample, write_lines, write_run

PACKAGES = Path(__file__).parents[2]
STORED_RUNS = sorted(PACKAGES.glob("*/tests/format-*/**/run.json"))


def steps(count, **metrics):
    return [{"step": step, **{name: of(step) for name, of in metrics.items()}} for step in range(1, count + 1)]


def test_two_real_runs_are_compared(configure, run, tmp_path):
    validated = {"data.validation_share": 0.05, "train.validate_every": 1, "checkpoint.best": "loss"}
    logged = [run(configure(validated | {"optimizer.lr": lr, "output": tmp_path / str(lr)})) for lr in (1e-3, 0.5)]
    run_bridge("inspect", str(tmp_path / "0.001"), str(tmp_path / "0.5"))
    assert "Settings that differ" in (tmp_path / "0.001/inspect/comparison.html").read_text()

    runs = read_runs([tmp_path / "0.001", tmp_path / "0.5"])
    assert tables.differing_settings(runs) == {"optimizer.lr": ["0.001", "0.5"]}
    best = [(row.step, row.scores["loss"]) for row in tables.scores(runs).validations if "best loss" in row.label]
    lowest = [min(lines, key=lambda line: line["val_loss"]) for lines in logged]
    assert best == [(line["step"], line["val_loss"]) for line in lowest]
    later = logged[0][1:]
    rate = sum(line["tokens"] for line in later) / sum(line["seconds"] for line in later)
    assert tables.speeds(runs)[0].tokens_per_second == pytest.approx(rate)


@pytest.mark.parametrize("marker", STORED_RUNS, ids=lambda marker: str(marker.parent.relative_to(PACKAGES)))
def test_every_stored_run_has_a_page(marker, tmp_path):
    assert 'data-metric="loss"' in write_report(marker.parent, tmp_path / "page.html").read_text()


def test_a_dead_layer_is_named(configure, run):
    class Silence(Callback):
        def on_train_start(self, state):
            state.model[0].module.decoder.layers[3].pre_mlp_layernorm.weight.data.zero_()

    config = configure(inspected())
    run(config, callbacks=[Silence()])
    page = write_report(config.output).read_text()
    assert re.search(r"dead</b><td><code>layers\.4\.mlp\.linear_fc1</code><td>its output is 100% zeros", page)
    assert "<code>layers.2." not in page


def test_a_nan_has_one_origin_with_its_rows_until_the_run_goes_on(configure, run):
    config = configure(inspected() | {"checkpoint.every": 1})
    with pytest.raises(NonFiniteError) as error:
        run(config, callbacks=[NanInBackward(layer=5, rank=0)])
    page = write_report(config.output).read_text()
    assert set(re.findall(r'class="origin"><th>([^<]*)', page)) == {"layers.6.mlp.linear_fc1"}
    assert re.findall(r'<b class="exploding">(.*?)</b>', page) == ["not finite"]
    rows = re.findall(r"<li>([^<]*)", page)
    assert f"The rows of that micro-batch: {', '.join(rows)}." in str(error.value)

    run(config)
    assert "began" not in write_report(config.output).read_text().partition("<main>")[2]


def test_a_module_without_weights_marks_the_rows_around_it(configure, run):
    class Spoil(Callback):
        def on_train_start(self, state):
            attention = state.model[0].module.decoder.layers[2].self_attention
            attention.register_forward_hook(lambda module, inputs, output: output * torch.nan)

    config = configure(inspected())
    with pytest.raises(NonFiniteError, match="self_attention, in the forward"):
        run(config, callbacks=[Spoil()])
    marked = set(re.findall(r'class="origin"><th>([^<]*)', write_report(config.output).read_text()))
    assert marked == {"layers.3.self_attention.linear_qkv", "layers.3.self_attention.linear_proj"}


def test_a_failure_of_format_1_is_shown_without_statistics(tmp_path):
    folder = write_run(tmp_path / "run", steps(1, loss=float))
    shutil.copytree(Path(__file__).with_name("format-1"), folder / "inspect")
    page = write_report(folder).read_text()
    assert "<code>decoder.layers.5.mlp.linear_fc1</code>, in the backward pass on rank 1" in page
    assert "<li>chats.jsonl, line 7" in page


def test_suspects():
    norms = {1: (1, 1.5), 2: (1, 90), 3: (1e-6, 1e-6), 4: (2, 1)}
    series = {(f"layers.{n}.fc", "wgrad", "l2_norm"): dict(enumerate(values, 1)) for n, values in norms.items()}
    series["layers.6.router", "output", "expert_load"] = {2: [0.5, 0.0, 0.5]}
    verdicts = [(suspect.layer[7], suspect.verdict) for suspect in find_suspects(series)]
    assert verdicts == [("2", "exploding"), ("6", "dead"), ("3", "vanishing")]


@pytest.mark.parametrize(("role", "first"), [("output", "layers.2"), ("wgrad", "layers.3")])
def test_without_a_trace_the_first_layer_of_the_pass_is_the_origin(role, first):
    at_step_2 = {1: 1.0, 2: math.nan, 3: math.inf, 4: 1.0}
    series = {(f"layers.{n}", role, "std"): {1: 1.0, 2: value} for n, value in at_step_2.items()}
    spread = find_spread(series)
    assert (spread.step, spread.first_layer, len(spread.layers)) == (2, first, 2)
    assert find_suspects(series) == []


def test_a_long_run_has_few_points_and_keeps_its_spike(tmp_path):
    folder = write_run(tmp_path / "run", steps(30_000, loss=lambda step: 500 if step == 12_345 else 1))
    (chart,) = curves.charts(read_runs([folder]))
    points = chart.lines[0].points.values()
    assert len(points) == curves.MAX_POINTS
    assert [(point.first_step, point.last_step) for point in points if point.high == 500] == [(12_251, 12_500)]
    assert chart.y.ticks() == [1, 10, 100]


@pytest.mark.parametrize("values", [[0], [3, 3], [-1e308, 1e308], [math.nan], [10**400, 1], [5e-324, 1], ["a", None]])
def test_any_logged_values_can_be_drawn(tmp_path, values):
    names = ("loss", "val_mine", "seconds", "tokens", "data_seconds")
    lines = [{"step": step, **dict.fromkeys(names, value)} for step, value in enumerate(values, 1)]
    page = write_report(write_run(tmp_path / "run", lines)).read_text()
    geometry = " ".join(re.findall(r'(?:points|style|d)="([^"]*)"', page))
    assert not re.search("nan|inf", geometry)
    assert all(0 <= float(number) <= 100 for number in re.findall(r"-?[\d.]+", geometry))


def test_scores_start_from_the_baseline(tmp_path):
    folder = write_run(tmp_path / "run", steps(3, reward=float, val_reward=lambda step: step / 4))
    (folder / "baseline.json").write_text(json.dumps({"step": 0, "val_reward": 0.125}))
    rows = tables.scores(read_runs([folder])).validations
    assert [(row.label, row.scores["reward"]) for row in rows] == [("before training", 0.125), ("step 3", 0.75)]


def test_replies_are_the_first_and_last_and_changed_prompts_lead(tmp_path):
    folder = write_run(tmp_path / "run", steps(20, loss=float))
    samples = [sample(step, f"q{n}", f"a{step}", exact=n == 27 and step) for step in (0, 10, 20) for n in range(30)]
    samples += [sample(step, "count", "x" * 5000, "rollout", reward=n) for step in (1, 5, 9) for n in range(4)]
    write_lines(folder / "samples.jsonl", samples)
    found = replies.read_replies(read_runs([folder]))
    assert [reply.sample.reply for reply in found.validation[0].replies] == ["a0", "a20"]
    assert (found.validation[0].text, len(found.validation), found.unshown_prompts) == ("q27", 24, 6)
    assert [[reply.sample.step for reply in group.replies] for group in found.rollouts] == [[1] * 4, [9] * 4]
    assert "1,000 characters left out" in found.rollouts[0].replies[0].sample.reply


def test_pictures_are_spread_over_the_run_and_a_broken_one_is_said_to_be(tmp_path):
    folder = write_run(tmp_path / "run", steps(11, loss=float), {"train": {"preview": ["a fox"]}})
    (folder / "previews").mkdir()
    for step in range(1, 13):
        Image.new("RGB", (8, 8)).save(folder / f"previews/step-{step}-1.png")
    (folder / "previews/step-11-1.png").write_bytes(b"\x89PNG")
    (strip,) = pictures.galleries(read_runs([folder]))["a fox"]
    assert [picture.step for picture in strip.pictures] == [1, 3, 5, 7, 9, 11]
    assert write_report(folder).read_text().count("cannot be decoded") == 1


def test_runs_of_one_name_are_told_apart_and_a_repeated_one_counts_once(tmp_path):
    first, second = (write_run(tmp_path / name / "run", []) for name in "ab")
    assert [run.name for run in read_runs([first, second, first / "../run"])] == ["a/run", "b/run"]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("metrics.jsonl", '{"step": 1}\n{"step": \n', r"metrics\.jsonl, line 2, is damaged"),
        ("samples.jsonl", '{"step": 1, "kind": "validation"}\n', r"samples\.jsonl, line 1, is damaged"),
        ("baseline.json", "[]", r"baseline\.json is damaged"),
        ("config.yaml", "3", r"config\.yaml is damaged"),
        ("inspect/non-finite.json", '{"format": 1}', r"non-finite\.json is damaged"),
        ("inspect/statistics.jsonl", '{"format": 2, "step": 1}\n', "has format 2"),
        ("inspect/statistics.jsonl", '{"format": 1, "step": 1, "layers": 3}\n', "line 1, is damaged"),
    ],
)
def test_damage_is_one_message(tmp_path, file, content, message):
    folder = write_run(tmp_path / "run", [])
    (folder / "inspect").mkdir()
    (folder / file).write_text(content)
    with pytest.raises(CheckpointError, match=message):
        write_report(folder)
