import json

import pytest
from megatron.energon import Cooker, DefaultTaskEncoder, WorkerConfig, get_loader, get_val_dataset, stateless

from bridge.data import prepare as preparing
from bridge.data.config import DataConfig
from bridge.data.prepare import prepare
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


def test_an_interrupted_prepare_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(*_):
        assert not (tmp_path / "shards").exists()
        raise KeyboardInterrupt

    monkeypatch.setattr(preparing, "write_metadata", interrupt)
    with pytest.raises(KeyboardInterrupt):
        prepare(DataConfig(train=write_rows(tmp_path / "a.jsonl", CHATS)), tmp_path / "shards")
    assert [path.name for path in tmp_path.iterdir()] == ["a.jsonl"]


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
