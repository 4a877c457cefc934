"""The order of a stream, its saved state and its bad rows."""

import errno
import gzip
import json
from collections import Counter
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bridge.data.config import DataConfig
from bridge.data.stream import slices
from bridge.data.stream.readers import Cursor
from bridge.errors import CheckpointError, DataError
from harness.data import open_dataset, tokens_and_labels
from harness.energon import energon_prepare, write_shards
from harness.streams import open_stream, text_of, texts_of

TEXTS = [f"row {number:03}" + "é" * (number % 7) for number in range(240)]
PINNED = Path(__file__).with_name("stream-format-1")


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    """So that a small file has several readers."""
    monkeypatch.setattr(slices, "SLICE_BYTES", 100)


def lines(texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode()


def written(path, content):
    path.write_bytes(content)
    return path


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    rows = [{"text": text} for text in TEXTS]
    (folder / "gz").mkdir()
    for name, texts in (("a", TEXTS[:10]), ("b", TEXTS[10:]), ("empty", [])):
        written(folder / f"gz/{name}.jsonl.gz", gzip.compress(lines(texts)))
    pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet", row_group_size=5)
    shards = [[{"txt": text} for text in TEXTS[start : start + 80]] for start in (0, 80, 160)]
    return {
        "lines": written(folder / "a.jsonl", lines(TEXTS)),
        "windows lines": written(folder / "b.jsonl", b"\xef\xbb\xbf" + lines(TEXTS).replace(b"\n", b"\r\n\r\n")[:-4]),
        "array": written(folder / "array.jsonl", json.dumps(rows, indent=1).encode()),
        "utf-16": written(folder / "wide.jsonl", lines(TEXTS).decode().encode("utf-16")),
        "csv": written(folder / "a.csv", "\n".join(["text", *TEXTS]).encode()),
        "gzip": folder / "gz",
        "parquet": folder / "a.parquet",
        "tar": f"{write_shards(folder / 'tar', shards)}/s{{0..2}}.tar",
        "energon": energon_prepare(write_shards(folder / "energon", shards)),
    }


FORMATS = ["lines", "windows lines", "array", "utf-16", "csv", "gzip", "parquet", "tar", "energon"]


@pytest.mark.parametrize("name", FORMATS)
def test_file_order_gives_the_tokens_and_labels_of_an_index(sources, name):
    streamed = open_stream(sources[name], shuffle=False).feed(0, 240).step(1)
    sequences = [sample.content.sequences[0] for sample in streamed]
    expected = tokens_and_labels(open_dataset(sources[name], loss_on="all"))
    assert [(sequence.tokens.tolist(), sequence.trained.tolist()) for sequence in sequences] == expected


@pytest.mark.parametrize("name", FORMATS)
def test_each_pass_has_every_row_once_in_a_new_order(sources, name):
    readers = 1 if "lines" in name else 16  # readers of lines take turns by bytes, so their passes end apart
    feed = open_stream(sources[name], shuffle_buffer=32, readers=readers).feed(0, 24)
    first = texts_of(feed, range(1, 11))
    second = texts_of(feed, range(11, 21))
    assert sorted(first) == sorted(second) == TEXTS
    assert len({tuple(first), tuple(second), tuple(TEXTS)}) == 3


def test_several_readers_of_lines_keep_close_to_whole_passes(sources):
    feed = open_stream(sources["lines"], shuffle_buffer=32).feed(0, 24)
    counts = Counter(texts_of(feed, range(1, 31)))
    assert len(feed.state(30)["streams"][0]["cursors"]) > 2
    assert counts.keys() == set(TEXTS)
    assert set(counts.values()) <= {2, 3, 4}


def test_opening_reads_only_a_sample(sources):
    (_, index), *_ = open_stream(sources["lines"]).indexes
    assert index.findings.rows == 32


def mixture(sources):
    return [{"path": sources["lines"], "weight": 3}, {"path": sources["gzip"], "weight": 1}]


def test_sources_are_mixed_by_weight(sources):
    origins = [sample.content.origin for sample in open_stream(mixture(sources)).feed(0, 400).step(1)]
    assert sum(".gz" in origin for origin in origins) == pytest.approx(100, abs=2)


@pytest.mark.parametrize("workers", [2, 3, 16])
def test_any_number_of_workers_share_out_the_same_rows_evenly(sources, workers):
    dataset = open_stream(mixture(sources), shuffle_buffer=16)
    schedule = dataset.streamed.stream("0", 32, dataset.ledger()).schedule

    def rows_of(worker, count):
        shares = schedule.shares(0, [Cursor()] * len(schedule.readers), worker, count, dataset.streamed.encoder)
        return [(turn, row.origin) for share in islice(shares, 20) for turn, row in share.drawn]

    shares = [rows_of(worker, workers) for worker in range(workers)]
    assert sorted(row for share in shares for row in share) == rows_of(0, 1)
    assert list(map(len, shares)) == pytest.approx([640 / workers] * workers, abs=5)


@pytest.mark.parametrize("name", ["lines", "gzip", "parquet", "tar", "energon"])
def test_the_state_of_any_step_continues_it_though_the_stream_has_run_ahead(sources, name):
    settings = {"shuffle_buffer": 20, "max_length": 12, "overlong": "split"}  # a row may straddle two steps
    dataset = open_stream(sources[name], **settings)
    unbroken = dataset.feed(0, 23)
    steps = [texts_of(unbroken, range(step, step + 1)) for step in range(1, 25)]
    for step in range(22):
        resumed = dataset.feed(0, 23)
        resumed.resume(step, json.loads(json.dumps(unbroken.state(step))))
        assert texts_of(resumed, range(step + 1, step + 3)) == steps[step] + steps[step + 1]
        assert resumed.state(step + 2) == unbroken.state(step + 2)


def test_a_state_of_format_1_continues_with_the_rows_that_it_always_did():
    pinned = json.loads((PINNED / "state.json").read_text())
    dataset = open_stream(PINNED / "rows.jsonl", shuffle_buffer=16)
    feed = dataset.feed(0, 10)
    feed.resume(7, pinned["state"])
    assert dataset.train.fingerprint == pinned["fingerprint"]
    assert texts_of(feed, range(8, 30)) == pinned["texts"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.update(stream_format=2), "needs a newer Bridge"),
        (lambda state: state.update(streams=[]), "damaged"),
        (lambda state: state["streams"][0].update(position=-1), "damaged"),
        (lambda state: state["streams"][0]["cursors"].pop(), "damaged"),
        (lambda state: state["streams"][0]["cursors"][0].update(open_slices=[[10**6, 0]]), "damaged"),
    ],
)
def test_a_damaged_state_is_refused(sources, change, message):
    feed = open_stream(sources["lines"]).feed(0, 8)
    feed.step(1)
    state = json.loads(json.dumps(feed.state(1)))
    change(state)
    with pytest.raises(CheckpointError, match=message):
        feed.resume(1, state)


def with_bad_rows(tmp_path, *places):
    rows = lines(TEXTS).splitlines(keepends=True)
    for place in places:
        rows[place] = b'{"text": broken\n'
    return written(tmp_path / "bad.jsonl.gz", gzip.compress(b"".join(rows)))


def test_a_bad_row_stops_the_step_that_reaches_it(tmp_path):
    feed = open_stream(with_bad_rows(tmp_path, 100), shuffle=False).feed(0, 10)
    assert texts_of(feed, range(1, 11)) == TEXTS[:100]
    with pytest.raises(DataError, match=r"bad\.jsonl\.gz, line 101: .*max_bad_rows"):
        feed.step(11)


def test_bad_rows_are_named_and_count_once_over_passes_and_resumptions(tmp_path):
    path = with_bad_rows(tmp_path, 100, 200)
    feed = open_stream(path, shuffle=False, max_bad_rows=2).feed(0, 20)
    assert len(set(texts_of(feed, range(1, 40)))) == 238
    notes = [note for after in feed.after.values() for note in after.notes]
    assert [note.partition(":")[0] for note in notes] == [f"skipped {path}, line {line}" for line in (101, 201)]
    assert [feed.after[step].bad_rows for step in (5, 6, 39)] == [0, 1, 2]

    stricter = open_stream(path, shuffle=False, max_bad_rows=1).feed(0, 20)
    stricter.resume(7, feed.state(7))
    with pytest.raises(DataError, match=r"line 201.*one more bad row than data\.max_bad_rows=1"):
        stricter.step(12)


def test_a_line_of_a_sliced_file_is_named_by_its_offset(tmp_path):
    path = written(tmp_path / "a.jsonl", lines(TEXTS) + b"{broken}\n")
    with pytest.raises(DataError, match=f"a.jsonl, byte {len(lines(TEXTS))}: "):
        open_stream(path).feed(0, 500).step(1)


def test_a_source_without_a_usable_row_is_refused_before_step_1(tmp_path):
    path = written(tmp_path / "a.jsonl", b'{"unknown": 1}\n' * 50)
    with pytest.raises(DataError, match="none of its 50 rows is usable"):
        open_stream(path, max_bad_rows=1000)


def test_a_file_that_goes_is_never_skipped(tmp_path):
    path = written(tmp_path / "a.jsonl", lines(TEXTS))
    feed = open_stream(path, max_bad_rows=1000).feed(0, 10)
    path.unlink()
    with pytest.raises(DataError, match="has changed or gone since the run began"):
        feed.step(1)


@pytest.mark.parametrize("size", [3, 100])
def test_a_shard_that_its_index_does_not_describe_is_refused(tmp_path, size):
    folder = energon_prepare(write_shards(tmp_path / "set", [[{"txt": text} for text in TEXTS[:50]]]))
    other = write_shards(tmp_path / "other", [[{"txt": text} for text in TEXTS[:size]]])
    (other / "s0.tar").replace(folder / "s0.tar")
    with pytest.raises(DataError, match="Prepare the dataset again"):
        open_stream(folder).feed(0, 60).step(1)


def test_a_hub_data_set_streams_by_its_shards(tmp_path):
    for number in range(3):
        written(tmp_path / f"train-{number}.jsonl", lines(TEXTS[number::3]))
    streamed = open_stream(f"hf://{tmp_path}").feed(0, 240).step(1)
    assert sorted(text_of(sample.content) for sample in streamed) == TEXTS


def test_a_hub_data_set_that_is_joined_with_a_file_gives_all_its_rows(tmp_path):
    (tmp_path / "hub").mkdir()
    for number in range(4):
        written(tmp_path / f"hub/train-{number}.jsonl", lines(TEXTS[number:60:4]))
    own = written(tmp_path / "own.jsonl", lines(TEXTS[60:]))
    assert sorted(texts_of(open_stream([f"hf://{tmp_path}/hub", own]).feed(0, 240), range(1, 2))) == TEXTS


def test_a_file_that_is_cut_is_never_skipped(tmp_path):
    path = written(tmp_path / "a.jsonl", lines(TEXTS))
    feed = open_stream(path, max_bad_rows=1000).feed(0, 10)
    written(path, lines(TEXTS[:50]))
    with pytest.raises(DataError, match="has changed or gone since the run began"):
        feed.step(1)


@pytest.mark.parametrize("name", ["lines", "csv"])
def test_a_failing_disk_is_no_bad_row(sources, name, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.ESTALE, "Stale file handle")

    feed = open_stream(sources[name], max_bad_rows=1000).feed(0, 10)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", fail)
        with pytest.raises(DataError, match="Stale file handle"):
            feed.step(1)


@pytest.mark.parametrize("name", ["array", "utf-16"])
def test_a_file_among_too_many_to_look_into_is_still_read_by_its_content(sources, name, monkeypatch):
    monkeypatch.setattr(slices, "MAX_FILES_LOOKED_INTO", 0)
    assert texts_of(open_stream(sources[name], shuffle=False).feed(0, 240), range(1, 2)) == TEXTS


def test_settings_that_the_sampled_rows_do_not_show_are_part_of_the_identity(sources):
    assert open_stream(sources["lines"], loss_on="last").identity != open_stream(sources["lines"]).identity


def test_a_stream_cannot_hold_out_a_share():
    with pytest.raises(ValueError, match="does not count its rows"):
        DataConfig(stream=True, validation_share=0.1)
