import json

import pytest
from megatron.energon import Cooker, DefaultTaskEncoder, WorkerConfig, get_loader, get_val_dataset, stateless

from bridge.data import shard_writing
from bridge.data.config import DataConfig
from bridge.data.prepare import prepare, write_dataset
from bridge.errors import DataError
from bridge.models.language.tiny import exercises, write_rows
from harness.data import open_dataset, tokens_and_labels

CHATS = [{"question": q, "answer": a, "system": "Count."} for q, a in exercises(25)]
PAIRS = [{"prompt": q, "chosen": a, "rejected": "no"} for q, a in exercises(25)]


@pytest.mark.parametrize(("rows", "pairs"), [([*CHATS, {"text": "é"}], False), (PAIRS, True)])
def test_shards_give_the_tokens_of_their_source(tmp_path, rows, pairs):
    train, held = write_rows(tmp_path / "a.jsonl", rows), write_rows(tmp_path / "b.jsonl", rows[:3])
    prepare(DataConfig(train=train, validation=held), tmp_path / "shards", rows_per_shard=10)
    assert len(list(tmp_path.glob("shards/*.tar"))) == 4
    from_shards = open_dataset(tmp_path / "shards", validation=tmp_path / "shards", pairs=pairs)
    assert tokens_and_labels(from_shards) == tokens_and_labels(open_dataset(train, pairs=pairs))
    assert len(from_shards.validation) == 3


def test_energon_reads_them(tmp_path):
    prepare(DataConfig(train=write_rows(tmp_path / "a.jsonl", CHATS)), tmp_path / "shards", rows_per_shard=10)

    class Raw(DefaultTaskEncoder):
        decoder = None
        cookers = (Cooker(stateless(lambda sample: dict(sample))),)

    workers = WorkerConfig(rank=0, world_size=1, num_workers=0)
    dataset = get_val_dataset(
        tmp_path / "shards", split_part="train", worker_config=workers, batch_size=None, task_encoder=Raw()
    )
    assert [json.loads(s["json"])["messages"][-1]["content"] for s in get_loader(dataset)] == [
        r["answer"] for r in CHATS
    ]


def shards_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.tar")}


def test_workers_write_the_shards_that_one_process_does(tmp_path):
    rows = write_rows(tmp_path / "a.jsonl", CHATS)
    for workers in (1, 3):
        prepare(DataConfig(train=rows, workers=workers), tmp_path / str(workers), rows_per_shard=4)
    assert len(shards_in(tmp_path / "1")) == 7
    assert shards_in(tmp_path / "3") == shards_in(tmp_path / "1")


def test_an_interrupted_prepare_keeps_the_shards_whose_rows_are_the_same(tmp_path, monkeypatch):
    def interrupt(*_):
        assert not (tmp_path / "shards").exists()
        raise KeyboardInterrupt

    files = [write_rows(tmp_path / "a.jsonl", CHATS[:10]), write_rows(tmp_path / "b.jsonl", CHATS[10:])]
    with monkeypatch.context() as patched:
        patched.setattr(shard_writing, "write_metadata", interrupt)
        with pytest.raises(KeyboardInterrupt):
            prepare(DataConfig(train=files), tmp_path / "shards", rows_per_shard=5)
    written = {path.name: path.stat().st_mtime_ns for path in tmp_path.glob(".shards.partial/dataset/*.tar")}
    assert len(written) == 5

    write_rows(files[1], CHATS[:7])
    prepare(DataConfig(train=files), tmp_path / "shards", rows_per_shard=5)
    kept = [
        path.name for path in sorted(tmp_path.glob("shards/*.tar")) if path.stat().st_mtime_ns == written[path.name]
    ]
    assert kept == ["train-000000.tar", "train-000001.tar"]
    prepare(DataConfig(train=files), tmp_path / "unbroken", rows_per_shard=5)
    assert shards_in(tmp_path / "shards") == shards_in(tmp_path / "unbroken")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.jsonl", "b.jsonl", "shards", "unbroken"]


def test_samples_from_any_iterable_are_sharded(tmp_path):
    samples = ({"txt": f"row {number}".encode()} for number in range(5))
    write_dataset(tmp_path / "shards", {"train": samples}, rows_per_shard=2, workers=2)
    assert len(shards_in(tmp_path / "shards")) == 3
    assert len(open_dataset(tmp_path / "shards").train) == 5


def test_metadata_cannot_run_code_and_a_newer_format_is_refused(tmp_path, monkeypatch):
    prepare(DataConfig(train=write_rows(tmp_path / "a.jsonl", CHATS)), tmp_path / "shards")
    meta = tmp_path / "shards/.nv-meta"
    (tmp_path / "trap.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    (meta / "dataset.yaml").write_text("__module__: trap\n__class__: Trap\n")
    assert len(open_dataset(tmp_path / "shards").train) == 25

    (meta / "checksums.json").unlink()
    (meta / "bridge.json").write_text('{"format": 2}')
    with pytest.raises(DataError, match="shard format 2"):
        open_dataset(tmp_path / "shards")
    (meta / "split.yaml").write_text("!!python/module:trap")
    with pytest.raises(DataError, match="does not describe an Energon dataset"):
        open_dataset(tmp_path / "shards")
