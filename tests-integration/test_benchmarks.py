"""The benchmarks at toy sizes, so that they keep working. Nothing here looks at a time."""

import json
import pkgutil
import re
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from benchmarks import breakdown, chart, generation, grpo, precision, saving
from benchmarks.cluster import traffic
from benchmarks.gpu import qwen, runner, targets
from benchmarks.measuring import StepMeter, Timing, best_micro_batch
from bridge.training.task import create_task
from harness.counting import CountBytes
from harness.marks import slow


def in_this_process(function, *arguments, timeout=None):
    return function(*arguments)


@pytest.mark.parametrize(
    "case", [slow(case) if case.startswith("qwen") and "lora" not in case else case for case in runner.CASES]
)
def test_a_gpu_case_runs_with_its_peers_on_the_same_tokens(case, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    runner.main([case, "--small", f"--out={tmp_path}", f"--work={tmp_path}"], in_this_process)
    bridge, *peers = json.loads((tmp_path / "results.json").read_text())["cases"][case].values()
    assert [side["error"] for side in (bridge, *peers) if "error" in side] == []
    assert all(peer["tokens"] == bridge["tokens"] for peer in peers)
    assert (tmp_path / "results.md").read_text().count("x |") == 1 + len(peers) > 1
    for side in (bridge, *peers):
        assert len(side["grad_norms"]) == len(side["seconds"])
        assert min(side["grad_norms"]) > 0
        assert any(name.startswith("aten::") for name in side["kernels"])
    if case.startswith("qwen"):
        assert [peer["losses"][0] for peer in peers] == pytest.approx([bridge["losses"][0]] * len(peers), rel=0.01)


def result(seconds, peak_bytes=1):
    """The first step, one that compiled and the profiled one are all slow."""
    timing = Timing([99, seconds, 99, seconds, 99], [1000] * 5, [1.0] * 5, peak_bytes, [4e14] * 5, [2.0] * 5, [2, 4])
    return asdict(timing)


def test_a_target_is_judged_on_steady_steps_against_the_best_micro_batch():
    sides = {"Bridge": result(1.0, peak_bytes=5), "Bridge, FP8": result(0.5), "Bridge, as it is": result(1.25)}
    sides |= {"TRL with Liger (1 row a pass)": result(4.0, 9), "TRL with Liger (2 rows a pass)": result(2.0, 4)}
    sides |= {"TRL with Liger (4 rows a pass)": {"error": "OutOfMemoryError"}}
    judged = [targets.judge(target, sides, 1e15) for target in targets.TARGETS if target.case == "qwen3-8b-lora"]
    assert judged == [(1000, False), (2000, False), (2, False), (4, True), (0.8, False)]  # the third needs more memory
    assert targets.judge(targets.Target("", 40, "% of peak"), sides, 1e15) == (40, True)

    results = {"machine": {"device": "H100", "torch": "2", "peak_flops": 1e15}, "small": False}
    text = targets.report(results | {"cases": {"qwen3-8b-lora": sides}})
    assert "| qwen3-8b-lora | Bridge | 18,000 tokens/s | 1,000 | missed |" in text
    assert "| wan | Bridge | 450 TFLOP/s | not measured |" in text


def test_every_target_has_its_trainers():
    for target in targets.TARGETS:
        sides = pkgutil.resolve_name(runner.CASES[target.case]).SIDES
        assert target.side in sides
        assert any(side.startswith(target.against) for side in sides)


def test_a_step_that_compiles_is_not_timed():
    meter = StepMeter(4)
    doubled = torch.compile(lambda x: x * 2, backend="eager", dynamic=False)
    for size in (2, 2, 3, 3):
        meter.start_step()
        doubled(torch.ones(size))
        meter.end_step()
    assert meter.finish().steady_steps == [1, 3]


@pytest.mark.slow
def test_the_precisions_are_compared_with_bf16(configure, capsys):
    config = configure()
    arguments = [str(config.data.train), f"--model={config.model.source}", "--steps=3", "--rows=2"]
    precision.main(arguments, in_this_process)
    losses = json.loads(next(line for line in capsys.readouterr().out.splitlines() if line.startswith("{")))
    assert len({tuple(own) for own in losses.values()}) == len(precision.RUNS)

    with pytest.raises(SystemExit, match=r"More than 2% from the bf16 run: model\.fp8=rowwise$"):
        precision.main(arguments, lambda _, settings: [1.03 if "model.fp8" in settings else 1.0] * 3)


@pytest.mark.slow
def test_generation_and_grpo_are_timed_on_equal_work(toy_model, monkeypatch, capsys):
    for benchmark in (generation, grpo):
        monkeypatch.setattr(benchmark, "isolated", in_this_process)
    generation.main([f"--model={toy_model()}", "--prompts=3", "--tokens=4"])
    grpo.main([f"--model={toy_model()}", "--steps=2", "--tokens=4", "--trl-rows=8", "--eager"])
    assert "TRL, 8 rows in a pass" in capsys.readouterr().out  # it refuses to compare unequal tokens


def test_a_call_that_runs_out_of_time_is_continued(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    arguments, measured = ["qwen3-1.7b", "--small", f"--out={tmp_path}", f"--work={tmp_path}"], []

    def failing(function, *given, timeout):
        if function is runner._measure:
            measured.append(given[1])
            raise MemoryError("too large")
        return function(*given)

    runner.main([*arguments, "--minutes=0"], failing)
    assert "Left for another call: qwen3-1.7b (Bridge)" in capsys.readouterr().out
    for _ in range(2):
        runner.main(arguments, failing)
    assert measured == list(qwen.FULL_1_7B.SIDES)
    assert "failed: MemoryError too large" in (tmp_path / "results.md").read_text()


def test_saves_are_timed_with_and_without_checksums(toy_model, capsys):
    saving.main([f"--model={toy_model()}", "--repeats=1"])
    assert re.search(r"Hashing takes \d+\.\d% of a save", capsys.readouterr().out)


def test_the_breakdown_finds_each_kind_of_work_and_counts_none_twice(configure):
    shares = breakdown.profile(configure())
    assert len(shares) == 4
    assert {"attention", "matrix products", "optimizer"} < set(shares)
    assert min(shares.values()) > 0


def test_the_chart_is_drawn_from_the_page(tmp_path):
    table = "Text.\n\n| Work | Bridge | Peer | Peer at its fastest |\n|-|-|-|-|\n| A | 1,200 | 400 | 600 |\n\n| B |"
    assert chart.relative_speeds(table) == {"A": {"Bridge": 3, "Peer": 1, "Peer at its fastest": 1.5}}
    chart.main([f"--out={tmp_path}/chart.png"])
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("model", "layout", "precision"),
    [
        ("qwen3", {}, "bf16"),
        ("qwen3", {"tensor": 2}, "fp32"),
        ("qwen3", {"pipeline": 2}, "fp32"),
        ("mistral", {"context": 2}, "fp32"),
        ("mixtral", {"expert": 2}, "fp32"),
    ],
)
def test_the_cluster_model_matches_bytes_counted_on_ranks(configure, run, toy_model, model, layout, precision):
    changes = {"parallel": layout | {"overlap": True}, "model.precision": precision, "train.steps": 1}
    if "expert" in layout:  # each token goes to every expert, so their load is even
        changes["model.source"] = toy_model(model, num_experts_per_tok=4)
    config = configure(changes | {"train.batch_size": 12}, model)
    (step,) = run(config, 2, [CountBytes()])
    counted = [json.loads(path.read_text()) for path in Path(config.output).glob("bytes-*.json")]
    spec, width = create_task(config).spec, {"fp32": 4, "bf16": 2}[precision]
    sent = [sum(traffic(spec, config.parallel, 2, step["tokens"], width, rank["stage"]).values()) for rank in counted]
    assert sum(sent) == pytest.approx(sum(rank["sent"] for rank in counted), rel=0.01)
    memory = create_task(config).estimate_memory(2, step["tokens"])
    for use in ("weights", "gradients", "optimizer"):
        assert memory[use] == pytest.approx(max(rank[use] for rank in counted), rel=0.05)


def test_a_peer_gets_the_fastest_micro_batch_that_divides_its_batch(capsys):
    seconds = {1: 4, 2: 2, 3: 1, 6: 5}
    best = best_micro_batch("a peer", 6, lambda rows: Timing([9, seconds[rows]], [100, 100], [], 0))
    assert best == 3
    assert "1: 25.0, 2: 50.0, 3: 100.0, 6: 20.0" in capsys.readouterr().out
