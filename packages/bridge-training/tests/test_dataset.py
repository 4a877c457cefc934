import random
from collections import Counter

import numpy as np
import pytest

from bridge.data.order import Mixture, permute
from bridge.data.packing import plan_packs
from bridge.errors import DataError
from bridge.models.language.tiny import byte_tokenizer, write_rows
from harness.data import open_dataset, sequences_of


def numbered(path, count):
    return write_rows(path, [{"prompt": f"{path.stem} {n}", "completion": "ok"} for n in range(count)])


def origins(stream, start, count):
    rows = stream.take(start, count)
    return [rows[n].origin.rpartition("/")[2] for n in range(count)]


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000, 4097])
def test_a_shuffle_is_a_permutation(size):
    assert sorted(permute(np.arange(size), size, "key").tolist()) == list(range(size))


def test_a_shuffle_is_even():
    firsts = Counter(int(permute(np.arange(1), 5, str(key))[0]) for key in range(1000))
    assert all(150 < firsts[row] < 250 for row in range(5))


def test_the_order_is_part_of_the_checkpoint_format():
    assert permute(np.arange(10), 10, "0/all/0").tolist() == [1, 0, 4, 5, 6, 2, 8, 9, 3, 7]
    assert Mixture([3, 1]).locate(np.arange(8))[0].tolist() == [0, 0, 1, 0, 0, 0, 1, 0]


def test_each_epoch_has_every_row_once_in_a_new_order(tmp_path):
    sources = [numbered(tmp_path / "a.jsonl", 30), numbered(tmp_path / "b.jsonl", 11)]
    stream = open_dataset(sources, shuffle=True).train
    first, second = origins(stream, 0, 41), origins(stream, 41, 41)
    assert len(set(first)) == 41
    assert sorted(first) == sorted(second)
    assert first != second != origins(open_dataset(sources, shuffle=True, seed=1).train, 41, 41)
    assert origins(stream, 35, 12) == (first + second)[35:47]


def test_a_mixture_follows_its_weights_even_with_a_one_row_source(tmp_path):
    sizes = {"a": (50, 5), "b": (7, 3), "c": (1, 2)}
    sources = [{"path": numbered(tmp_path / f"{k}.jsonl", n), "weight": w} for k, (n, w) in sizes.items()]
    stream = open_dataset(sources, shuffle=True, workers=4).train
    for start in (0, 99_950):
        drawn = origins(stream, start, 100)
        assert Counter(origin[0] for origin in drawn) == {"a": 50, "b": 30, "c": 20}
    assert len({origin for origin in origins(stream, 0, 100) if origin[0] == "a"}) == 50


def test_a_validation_share_is_held_out_whatever_the_seed(tmp_path):
    dataset, other = (
        open_dataset(numbered(tmp_path / "a.jsonl", 40), validation_share=0.25, seed=n, shuffle=True) for n in (0, 1)
    )
    held, kept = origins(dataset.validation, 0, 10), origins(dataset.train, 0, 30)
    assert (len(dataset.validation), len(dataset.train), len({*held, *kept})) == (10, 30, 40)
    assert held == origins(other.validation, 0, 10)


def test_the_budget_covers_all_sources_and_the_cached_index(tmp_path):
    files = [numbered(tmp_path / name, 3) for name in ("a.jsonl", "b.jsonl")]
    for file in files:
        file.write_text("broken\n" + file.read_text())
    dataset = open_dataset(files, max_bad_rows=2)
    assert origins(dataset.train, 0, 1) == ["a.jsonl, line 2"]
    assert ["skipped 1 of 4 rows" in notice for notice in dataset.notices()] == [True, True]
    with pytest.raises(DataError, match=r"(?s)max_bad_rows=1.*a.jsonl, line 1.*b.jsonl, line 1"):
        open_dataset(files, max_bad_rows=1)


def test_an_unreadable_file_is_one_bad_row(tmp_path):
    numbered(tmp_path / "a.jsonl", 3)
    (tmp_path / "b.parquet").write_text("not parquet")
    dataset = open_dataset(tmp_path, max_bad_rows=1)
    assert len(dataset.train) == 3
    assert "b.parquet cannot be read" in dataset.notices()[0]


def test_no_labels_at_all_is_an_error_whatever_the_budget(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"messages": [{"role": "user", "content": "a"}]}] * 2)
    with pytest.raises(DataError, match="none of its 2 rows is usable"):
        open_dataset(path, max_bad_rows=9)


def test_long_rows_are_cut_only_on_request(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b" * 50}])
    with pytest.raises(DataError, match=r"line 1: has 72 tokens, more than data\.max_length=40"):
        open_dataset(path, max_length=40)
    dataset = open_dataset(path, max_length=40, overlong="truncate")
    assert len(sequences_of(dataset)[0]) == 40
    assert "32 tokens cut from 1 over-long rows" in dataset.notices()[0]
    with pytest.raises(DataError, match="nothing before the limit is trained"):
        open_dataset(path, max_length=10, overlong="truncate")


@pytest.mark.parametrize("length", [9, 10, 18, 19, 20, 95])
def test_a_split_document_has_every_token_predicted_once(tmp_path, length):
    (tmp_path / "a.txt").write_text(text := "".join(chr(33 + n % 90) for n in range(length)))
    windows = sequences_of(open_dataset(tmp_path / "a.txt", max_length=10, overlong="split"))
    assert max(map(len, windows)) <= 10
    assert byte_tokenizer().decode(np.concatenate([w.tokens[w.trained] for w in windows])) == text[1:] + "<|im_end|>"


def test_a_pair_must_differ_in_its_replies_and_within_the_limit(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "a", "chosen": "b" * 50, "rejected": "b" * 60}])
    with pytest.raises(DataError, match="the same within"):
        open_dataset(path, pairs=True, max_length=40, overlong="truncate")
    sides = {k: [{"role": "user", "content": k}, {"role": "assistant", "content": "b"}] for k in ("chosen", "rejected")}
    with pytest.raises(DataError, match="different prompts"):
        open_dataset(write_rows(path, [{"prompt": "a", **sides}]), pairs=True)


def test_unused_columns_are_reported(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"question": "a", "answer": "b", "context": "c"}])
    assert open_dataset(path).notices() == [f"{path}: columns not used: context"]


def test_the_index_is_reused_until_something_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("BRIDGE_CACHE", str(tmp_path / "cache"))
    path = numbered(tmp_path / "a.jsonl", 5)

    def was_cached(**settings):
        return open_dataset(path, **settings).indexes[0][1].was_cached

    assert [was_cached(), was_cached(shuffle=True), was_cached(loss_on="all")] == [False, True, False]
    fingerprint = open_dataset(path).train.fingerprint
    for block in tmp_path.glob("cache/index/files/*/*.block"):
        block.write_bytes(b"")
    assert not was_cached()
    path.write_text(path.read_text().replace("ok", "no"))
    assert open_dataset(path).train.fingerprint != fingerprint


@pytest.mark.parametrize("seed", range(30))
def test_packs_hold_every_row_once_and_ranks_have_equally_many(seed):
    generator = random.Random(seed)
    lengths = [generator.randint(2, 300) for _ in range(generator.randint(1, 60))]
    capacity, ranks = generator.choice([0, 256, 1000]), generator.randint(1, 5)
    plan = plan_packs(lengths, capacity, ranks)
    packs = [pack for packs in plan for pack in packs]
    assert sorted(row for pack in packs for row in pack) == list(range(len(lengths)))
    assert list(map(len, plan)) == [len(plan[0])] * ranks
    assert all(len(pack) <= 1 or sum(lengths[row] for row in pack) <= capacity for pack in packs)


def test_many_packs_are_nearly_full_and_ranks_nearly_even():
    lengths = np.random.default_rng(0).lognormal(5.3, 0.6, 2000).clip(2, 2048).astype(int)
    loads = np.array([[lengths[pack].sum() for pack in packs] for packs in plan_packs(lengths.tolist(), 2048, 4)])
    assert loads.mean() / 2048 >= 0.97
    assert loads.sum(1).min() / loads.sum(1).max() >= 0.97
