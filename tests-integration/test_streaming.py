"""Streamed runs on real ranks, with Energon's workers."""

import json
import shutil
from pathlib import Path
from random import Random

import pytest

from bridge.errors import CheckpointError, ConfigError, DataError
from bridge.models.language.tiny import tiny_files
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.overrides import override
from bridge.training.recipes import load_config, summaries
from bridge.training.task import create_task
from harness.docs import run_page
from harness.energon import energon_prepare, local_s3, write_metadataset, write_shards
from harness.marks import slow
from harness.runs import assert_same_run, column
from release import kills

STREAM = {"data.stream": True, "data.workers": 1}
TINY = [name for name in summaries() if name.endswith("-tiny")]


def sums(count, sign="+"):
    return [{"prompt": f"{n} {sign} 1?", "completion": "So " * (n % 5) + str(n + 1)} for n in range(count)]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def by_default(*names):
    return [name if name in names else slow(name) for name in TINY]


def tiny(recipe, output, changes):
    quiet = {"train.preview": [], "logging.tensorboard": False, "model.compile": False, "model.precision": "fp32"}
    return load_config(recipe, quiet | {"output": output, "train.steps": 3} | changes)


@pytest.mark.parametrize("recipe", [case for case in by_default("omni-tiny") if "bagel" not in str(case)])
def test_a_stream_in_file_order_is_the_indexed_run(recipe, run, tmp_path):
    """Omni's workers decode video after this process has, which once left them waiting for threads of its own."""
    indexed = tiny(recipe, tmp_path / "indexed", {"data.shuffle": False})
    streamed = run(override(indexed, STREAM | {"output": tmp_path / "streamed"}))
    assert column(streamed) == column(run(indexed))
    assert column(streamed, "bad_rows") == [0, 0, 0]


@pytest.mark.slow
def test_bagel_packs_a_stream_as_its_reference_does_and_resumes(run, tmp_path):
    config = tiny("bagel-tiny", tmp_path / "run", STREAM | {"checkpoint.every": 1, "checkpoint.keep": None})
    unbroken = run(config)
    assert unbroken[0]["loss"] == pytest.approx(create_task(config).reference_loss(None, 1), abs=1e-4)
    for step in (2, 3):
        shutil.rmtree(RunFolder(config.output).checkpoint(step))
    resumed = run(config)
    assert column(resumed) == column(unbroken)
    assert column(resumed, "samples_packed") == column(unbroken, "samples_packed")


@pytest.mark.parametrize("recipe", by_default("sft-tiny"))
def test_a_stream_killed_on_two_ranks_with_two_workers_each_repeats_the_unbroken_run(recipe, need_devices, tmp_path):
    need_devices(2)

    def kill(run, generator):
        run.wait_for_step(kills.steps_logged(run.folder) + 4)
        generator.choice(run.ranks()).kill()
        assert run.finish() != 0
        assert run.folder.saved_steps()

    assert kills.survive(recipe, 2, [kill], Random(0), tmp_path, stream=True) >= 6


@pytest.mark.slow
def test_a_signal_to_every_process_still_saves_the_last_step(tmp_path):
    kills.survive("sft-tiny", 2, [kills.interrupt_pipeline, kills.hang_up], Random(0), tmp_path, stream=True)


@pytest.fixture(scope="module")
def blend(tmp_path_factory):
    """A metadataset of two datasets that `energon prepare` made."""
    folder = tmp_path_factory.mktemp("blend")
    for name, sign in (("plus", "+"), ("and", "&")):
        samples = [{"json": row} for row in sums(60, sign)]
        energon_prepare(write_shards(folder / name, [samples[:30], samples[30:]]))
    return write_metadataset(folder / "blend.yaml", train={"blend": [{"path": "plus", "weight": 2}, {"path": "and"}]})


@pytest.mark.slow
def test_a_run_moves_to_other_ranks_workers_and_an_object_store_and_stays_the_same(configure, run, blend, tmp_path):
    saving = {"checkpoint.every": 2, "checkpoint.keep": None, "train.steps": 5, "data.shuffle": True}
    config = configure(STREAM | saving | {"data.train": blend})
    unbroken = run(config)
    for step in (4, 5):
        shutil.rmtree(RunFolder(config.output).checkpoint(step))
    with local_s3(tmp_path) as s3:
        moved = {"data.train": f"{s3.upload(blend.parent)}/blend.yaml", "data.workers": 2}
        resumed = run(override(config, moved), ranks=2)
    assert_same_run(resumed, unbroken)
    assert column(resumed, "tokens") == column(unbroken, "tokens")

    with pytest.raises(CheckpointError, match=r"data.shuffle_buffer"):
        run(override(config, {"data.shuffle_buffer": 8, "train.steps": 6}))
    with pytest.raises(CheckpointError, match=r"data.stream"):
        run(override(config, {"data.stream": False, "train.steps": 6}))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [{"parallel.tensor": 2}, {"parallel.pipeline": 2}, {"parallel.shard": True}], ids=str
)
def test_a_stream_is_the_same_in_any_layout(configure, run, blend, layout):
    settings = STREAM | {"data.train": blend.with_name("plus"), "data.shuffle": True}
    assert_same_run(run(configure(settings | layout), ranks=2), run(configure(settings)))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["vlm-tiny", "wan-tiny", "bagel-tiny"])
def test_media_and_latents_train_from_an_object_store(recipe, run, tmp_path):
    source = tiny(recipe, tmp_path / "unused", {})
    shards = Path(str(source.data.train)) if recipe == "wan-tiny" else tmp_path / "shards"
    if recipe != "wan-tiny":
        groups = source.data.train
        source = override(source, {"data.train": groups[0].path}) if isinstance(groups, list) else source
        create_task(source).write_shards(shards, 4, ["data.train"])
    with local_s3(tmp_path) as s3:
        for stream in (True, False):
            local = tiny(recipe, tmp_path / f"local-{stream}", {"data.train": shards, "data.stream": stream})
            remote = override(local, {"data.train": s3.upload(shards), "output": tmp_path / f"remote-{stream}"})
            assert column(run(remote)) == column(run(local))


def test_a_bad_row_saves_the_run_on_every_rank_and_a_larger_budget_continues_it(configure, run, tmp_path, capsys):
    rows = sums(80)
    rows[44] = {"prompt": "No reply."}
    path = write_lines(tmp_path / "rows.jsonl", rows)
    config = configure(STREAM | {"data.train": path, "train.batch_size": 20, "train.steps": 4})
    with pytest.raises(DataError, match=r"rows\.jsonl, line 45: .*max_bad_rows"):
        run(config, ranks=2)
    assert RunFolder(config.output).saved_steps() == [2]
    assert column(run(override(config, {"data.max_bad_rows": 1})), "bad_rows") == [0, 0, 1, 1]
    assert f"Note: skipped {path}, line 45" in capsys.readouterr().out


def test_check_samples_a_stream_and_says_so(bridge, toy_model, tmp_path):
    path = write_lines(tmp_path / "rows.jsonl", sums(1500))
    command = "check", "sft", f"model.source={toy_model()}", f"data.train={path}", "data.stream=true"
    status, output, _ = bridge(*command, "train.steps=10")
    assert status == 0
    assert "rows.jsonl (sampled): 1,000 rows read" in output
    assert "a sample of up to 1,000 rows" in output
    assert "per epoch" not in output
    status, _, errors = bridge(*command)
    assert status == 2
    assert "has no epochs. Set train.steps" in errors


def test_the_guide(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(shutil.copytree(tiny_files(), tmp_path / "work"))
    assert run_page("docs/streaming.md", {"MODEL": "model", "train.steps=1000": "train.steps=2"}, capture=capfd) == 2


def test_the_keys_of_a_stream_need_one(configure):
    with pytest.raises(ConfigError, match=r"data.readers is for a stream"):
        create_task(configure({"data.readers": 4}))


def test_an_answer_that_a_reward_cannot_use_is_a_bad_row(tmp_path):
    rows = [{"prompt": f"{n} + 1?", "answer": "none of these" if n == 40 else str(n + 1)} for n in range(60)]
    data = {"data.train": write_lines(tmp_path / "rows.jsonl", rows), "data.validation": None, "data.shuffle": False}
    settings = STREAM | data | {"grpo.rewards": "number", "train.batch_size": 50, "data.max_bad_rows": 1}
    feed = create_task(tiny("grpo-tiny", tmp_path / "run", settings)).feed
    assert len(feed.step(1)) == 50
    (note,) = [note for note in feed.after[1].notes if "skipped" in note]
    assert note.count("line 41") == 1
    assert feed.after[1].bad_rows == 1
