"""Damaged files, given to the real command: each gives the clean result or one message."""

import json
import shutil
from pathlib import Path
from random import Random

import pytest
import torch

from bridge.data.config import DataConfig
from bridge.data.indexing import table
from bridge.data.prepare import prepare
from bridge.errors import CheckpointError, DataError
from bridge.training.checkpoint import tensors
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.checkpoint.reader import Checkpoint
from bridge.training.overrides import override
from bridge.training.task import create_task
from harness.accidents import Training
from harness.damage import cut_short, flip_bit, flip_bit_at
from harness.forks import BRIDGE, run_forked
from harness.runs import column, read_metrics
from release import damage

FORMAT_1 = Path(__file__).parents[1] / "packages/bridge-training/tests/format-1"


@pytest.fixture(scope="module")
def clean(configure, run):
    """Its steps 1 and 2 are saved. Also gives the losses of three steps."""
    config = configure({"train.steps": 2, "checkpoint.every": 1})
    run(config)
    return config, column(run(configure()))


@pytest.fixture
def stopped(clean, tmp_path):
    """A copy of that run, with a step to go."""
    output = shutil.copytree(clean[0].output, tmp_path / "run")
    return override(clean[0], {"output": output, "train.steps": 3})


def the_message(status, output):
    assert (status, output.count("Error: "), "Traceback" in output) == (2, 1, False), output
    return output.partition("Error: ")[2]


def refusal_to_train(config, ranks=1):
    with Training(config, ranks) as training:
        return the_message(training.finish(), training.output)


def refusal_to_export(config, tmp_path):
    ended = run_forked([*BRIDGE, "export", config.output, tmp_path / "export"])
    assert not (tmp_path / "export").exists()
    return the_message(ended.returncode, ended.stderr)


def flip_a_weight(checkpoint):
    name = "model.embed_tokens.weight"
    values = Checkpoint(checkpoint).weight(name).numpy().tobytes()
    file = checkpoint / "__0_0.distcp"
    flip_bit_at(file, file.read_bytes().index(values[:64]) + 3, bit=6)  # the exponent's highest


def change_the_step(checkpoint):
    file = checkpoint / "state.json"
    file.write_text(file.read_text().replace('"step": 2', '"step": 3'))


def flip_the_index(checkpoint):
    flip_bit(checkpoint / ".metadata", Random(0))


def delete_the_checksums(checkpoint):
    (checkpoint / "checksums.json").unlink()


@pytest.mark.parametrize("harm", [flip_a_weight, change_the_step, flip_the_index, delete_the_checksums])
def test_a_damaged_checkpoint_names_the_one_to_fall_back_on(clean, stopped, run, tmp_path, harm):
    folder = RunFolder(stopped.output)
    harm(folder.checkpoint(2))
    for message in (refusal_to_train(stopped), refusal_to_export(stopped, tmp_path)):
        assert message.startswith(f"{folder.checkpoint(2)} is damaged")
        assert "fall back on step-1" in message
    assert folder.saved_steps() == [1, 2]
    folder.checkpoint(2).rename(tmp_path / "away")
    assert column(run(stopped)) == clean[1]


def test_damage_in_one_ranks_share_stops_all_ranks(stopped, need_devices):
    need_devices(2)
    checkpoint = RunFolder(stopped.output).checkpoint(2)
    flip_a_weight(checkpoint)
    assert "weight/model.embed_tokens.weight in __0_0.distcp does not match" in refusal_to_train(stopped, 2)


def test_damage_to_a_format_1_checkpoint_gives_no_traceback(tmp_path):
    checkpoint = shutil.copytree(FORMAT_1 / "run/checkpoints/step-2", tmp_path / "checkpoints/step-2")
    index = checkpoint / ".metadata"
    original = index.read_bytes()
    generator = Random(0)
    refusals = 0
    for _ in range(150):
        index.write_bytes(original)
        flip_bit(index, generator)
        try:
            opened = Checkpoint(checkpoint)
            opened.weight(min(opened.weights))
        except CheckpointError:
            refusals += 1
    assert refusals > 50

    index.write_bytes(original)
    change_the_step(checkpoint)
    with pytest.raises(CheckpointError, match="says that it is of step 3"):
        Checkpoint(checkpoint)


def test_damaged_assets_are_not_exported_and_training_writes_them_anew(stopped, tmp_path):
    tokenizer = RunFolder(stopped.output).assets / "tokenizer.json"
    original = tokenizer.read_bytes()
    cut_short(tokenizer, Random(0))
    assert "assets is damaged (tokenizer.json has" in refusal_to_export(stopped, tmp_path)
    with Training(override(stopped, {"train.steps": 2})) as finished:
        assert finished.finish() == 0
    assert tokenizer.read_bytes() == original


@pytest.fixture
def index(stopped, tmp_path, monkeypatch):
    monkeypatch.setenv("BRIDGE_CACHE", str(tmp_path / "cache"))
    return create_task(stopped).dataset.indexes[0][1]


def test_a_damaged_index_is_built_again(clean, stopped, index):
    with index.table.block_path(0).open("r+b") as tokens:
        tokens.write(bytes(4096))
    with Training(stopped) as training:
        assert training.finish() == 0
    assert "its index in the cache was damaged (0.block does not match its checksum)" in training.output
    assert column(read_metrics(stopped.output)) == clean[1]


def test_an_index_too_large_to_check_at_the_start_is_checked_by_row(stopped, index, monkeypatch):
    monkeypatch.setattr(table, "MAX_BYTES_CHECKED_AT_START", 0)
    expected = index[0].sequences[0].tokens.tolist()
    flip_bit_at(index.table.block_path(0), 0)
    damaged = create_task(stopped).dataset.indexes[0][1]
    assert damaged.was_cached
    with pytest.raises(DataError, match=r"is damaged\. Run the same command again"):
        damaged[0]
    assert create_task(stopped).dataset.indexes[0][1][0].sequences[0].tokens.tolist() == expected


@pytest.fixture
def shards(stopped, tmp_path):
    prepare(DataConfig(train=stopped.data.train), tmp_path / "shards", rows_per_shard=48)
    return tmp_path / "shards"


def test_a_damaged_shard_is_never_skipped_as_a_bad_row(stopped, shards):
    shard = shards / "train-000001.tar"
    flip_bit_at(shard, shard.read_bytes().index(b'"content": "') + 12)  # another letter, and still a good row
    message = refusal_to_train(override(stopped, {"data.train": shards, "data.max_bad_rows": 100}))
    assert message.startswith(f"{shards} is damaged (train-000001.tar does not match its checksum)")


def test_a_shard_leaves_a_split_only_by_exclusion(stopped, shards):
    config = override(stopped, {"data.train": shards})
    splits = {"split_parts": {"train": ["train-{000000..000001}.tar"]}}
    (shards / ".nv-meta/split.yaml").write_text(json.dumps(splits))
    with pytest.raises(DataError, match=r"split\.yaml does not name train-000002\.tar"):
        create_task(config).prepare()
    (shards / ".nv-meta/split.yaml").write_text(json.dumps(splits | {"exclude": ["train-000002.tar"]}))
    assert create_task(config).rows_per_epoch == 96


def test_large_tensors_are_saved_in_parts_that_any_layout_reads(clean, configure, run, monkeypatch):
    sizes = []
    save = torch.save
    config = configure({"train.steps": 2})
    with monkeypatch.context() as small:
        small.setattr(tensors, "MAX_PART_BYTES", 10_000)  # no multiple of a row
        small.setattr(torch, "save", lambda tensor, file: (sizes.append(tensor.nbytes), save(tensor, file)))
        run(config)
    assert 5_000 < max(sizes) <= 10_000
    in_parts, whole = (Checkpoint(RunFolder(each.output).checkpoint(2)) for each in (config, clean[0]))
    assert all(torch.equal(in_parts.weight(name), whole.weight(name)) for name in whole.weights)
    resumed = run(override(config, {"train.steps": 3, "parallel.tensor": 2}), ranks=2)
    assert column(resumed) == pytest.approx(clean[1], abs=1e-4)


def test_check_counts_the_host_memory_of_a_save(stopped):
    ended = run_forked([*BRIDGE, "check", RunFolder(stopped.output).config, "--json"])
    assert json.loads(ended.stdout)["save_host_bytes"] == 4 * create_task(stopped).parameter_count


def test_the_sweep_of_damage_runs(capsys):
    damage.main(["sft-tiny", "--places", "4"])
    assert "All 4:" in capsys.readouterr().out
