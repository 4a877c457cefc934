"""The index: what it keeps between runs, and that it is the same whoever builds it."""

import errno
import multiprocessing
import os
import random
import signal
import time

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers

from bridge.data import progress
from bridge.data.chat import locating, template
from bridge.data.config import DataConfig
from bridge.data.dataset import Dataset
from bridge.data.encoder import Encoder
from bridge.data.index import TokenIndexer
from bridge.data.indexing import building, parts
from bridge.data.openings import OpeningTokenizer
from bridge.data.records import Chat, Document
from bridge.data.rows import BadRowError
from bridge.data.token_widths import token_widths
from bridge.data.uses import RowUse
from bridge.data.workers import worker_count
from bridge.errors import ConfigError, DataError
from bridge.models.language.tiny import byte_tokenizer, write_rows
from harness.data import open_dataset, tokens_and_labels
from harness.marks import slow
from harness.templates import TRL_TEMPLATES, published, tokenizer_for

BLOCK_ROWS = 8


def rows(start, stop):
    return [{"prompt": f"Row {n}?", "completion": f"It is {n}.", "id": n} for n in range(start, stop)]


@pytest.fixture(autouse=True)
def small_blocks(tmp_path, monkeypatch):
    monkeypatch.setenv("BRIDGE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(parts, "LIGHTEST_BLOCK", BLOCK_ROWS)
    monkeypatch.setattr(parts, "HEAVIEST_BLOCK", BLOCK_ROWS)
    monkeypatch.setattr(building, "SECONDS_BEFORE_WORKERS", 0)


class Work:
    """Logs which process has tokenised which row. `before` runs ahead of each batch, with its row numbers."""

    def __init__(self, path):
        self.path = path
        self.before = lambda numbers: None

    def take(self):
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        self.path.unlink(missing_ok=True)
        return [(int(pid), name, int(number)) for pid, name, number in map(str.split, lines)]

    def rows(self):
        return sorted((name, number) for _, name, number in self.take())


@pytest.fixture
def work(tmp_path, monkeypatch):
    log, add = Work(tmp_path / "work.log"), TokenIndexer.add

    def logged(self, part, batch, block):
        log.before([row.number for row in batch])
        add(self, part, batch, block)
        with log.path.open("a") as file:
            file.write("".join(f"{os.getpid()} {part.path.name} {row.number}\n" for row in batch))

    monkeypatch.setattr(TokenIndexer, "add", logged)
    return log


def described(dataset):
    origins = [dataset.train.take(row, 1)[0].origin for row in range(len(dataset.train))]
    return tokens_and_labels(dataset), origins, dataset.notices(), dataset.train.fingerprint


def from_nothing(tmp_path, monkeypatch, source, **settings):
    monkeypatch.setenv("BRIDGE_CACHE", str(tmp_path / "other-cache"))
    return described(open_dataset(source, workers=1, **settings))


def meeting(count):
    """Holds each process at its first batch until `count` of them have one."""
    barrier, arrived = multiprocessing.get_context("fork").Barrier(count), set()

    def wait(_):
        if os.getpid() not in arrived:
            arrived.add(os.getpid())
            barrier.wait(60)

    return wait


def test_added_changed_and_removed_files_cost_only_themselves(tmp_path, monkeypatch, work):
    folder = tmp_path / "rows"
    folder.mkdir()
    write_rows(folder / "b.jsonl", rows(0, 30))
    write_rows(folder / "c.jsonl", rows(30, 50))
    open_dataset(folder)
    assert len(work.rows()) == 50
    write_rows(folder / "a.jsonl", rows(50, 52))
    open_dataset(folder)
    assert work.rows() == [("a.jsonl", 1), ("a.jsonl", 2)]
    write_rows(folder / "c.jsonl", rows(60, 61))
    open_dataset(folder)
    assert work.rows() == [("c.jsonl", 1)]
    (folder / "a.jsonl").unlink()
    dataset = described(open_dataset(folder))
    assert work.rows() == []
    assert dataset == from_nothing(tmp_path, monkeypatch, folder)


def test_an_interrupted_file_goes_on_at_the_block_under_way(tmp_path, monkeypatch, work):
    def interrupt(numbers):
        if 20 in numbers:
            raise KeyboardInterrupt

    path = write_rows(tmp_path / "a.jsonl", rows(0, 40))
    work.before = interrupt
    with pytest.raises(KeyboardInterrupt):
        open_dataset(path, workers=1)
    work.take()
    work.before = lambda numbers: None
    dataset = described(open_dataset(path, workers=1))
    assert work.rows() == [("a.jsonl", number) for number in range(2 * BLOCK_ROWS + 1, 41)]
    assert dataset == from_nothing(tmp_path, monkeypatch, path)


def test_workers_share_one_file_and_find_what_one_process_does(tmp_path, monkeypatch, work):
    path = write_rows(tmp_path / "a.jsonl", [*rows(0, 45), {"prompt": "Only?"}, *rows(45, 90)])
    work.before = meeting(3)
    dataset = described(open_dataset(path, workers=3, max_bad_rows=1))
    done = work.take()
    assert len({pid for pid, *_ in done}) == 3
    assert sorted(number for *_, number in done) == list(range(1, 92))
    work.before = lambda numbers: None
    assert dataset == from_nothing(tmp_path, monkeypatch, path, max_bad_rows=1)


def test_ranks_that_share_a_cache_share_the_pass(tmp_path, work):
    path = write_rows(tmp_path / "a.jsonl", rows(0, 90))
    work.before = meeting(2)
    context = multiprocessing.get_context("fork")
    fingerprints = context.SimpleQueue()
    other = context.Process(target=lambda: fingerprints.put(open_dataset(path, workers=1).train.fingerprint))
    other.start()
    own = open_dataset(path, workers=1).train.fingerprint
    other.join(60)
    assert (other.exitcode, fingerprints.get()) == (0, own)
    done = work.take()
    assert {pid for pid, *_ in done} == {os.getpid(), other.pid}
    assert sorted(number for *_, number in done) == list(range(1, 91))


def test_the_first_bad_row_is_named_though_a_later_one_is_found_sooner(tmp_path, work):
    path = write_rows(tmp_path / "a.jsonl", [*rows(0, 2), {"prompt": "?"}, *rows(0, 30), {"prompt": "?"}])
    work.before = lambda numbers: time.sleep(0.3 if 3 in numbers else 0)
    with pytest.raises(DataError, match=r"a\.jsonl, line 3: "):
        open_dataset(path, workers=2)


def test_the_block_of_a_worker_that_is_killed_is_built_by_another(tmp_path, monkeypatch, work):
    parent = os.getpid()

    def die(numbers):
        if 20 in numbers and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)

    path = write_rows(tmp_path / "a.jsonl", rows(0, 60))
    work.before = die
    assert described(open_dataset(path, workers=2)) == from_nothing(tmp_path, monkeypatch, path)


def test_an_error_in_a_worker_is_raised_once_as_it_is(tmp_path, work, capfd):
    def refuse(numbers):
        if 20 in numbers:
            raise ConfigError("No.")

    work.before = refuse
    with pytest.raises(ConfigError, match=r"^No\.$"):
        open_dataset(write_rows(tmp_path / "a.jsonl", rows(0, 60)), workers=2)
    assert capfd.readouterr().err == ""


def test_a_passing_failure_of_the_disk_is_no_bad_row_and_is_not_remembered(tmp_path, monkeypatch):
    def stale(path):
        raise OSError(errno.ESTALE, "Stale file handle")

    path = write_rows(tmp_path / "a.jsonl", rows(0, 3))
    with monkeypatch.context() as patched:
        patched.setattr("bridge.data.formats.text._byte_chunks", stale)
        with pytest.raises(DataError, match=r"a\.jsonl cannot be read just now: Stale file handle"):
            open_dataset(path, max_bad_rows=5)
    assert len(open_dataset(path).train) == 3


def test_links_to_one_file_from_two_folders_have_an_index_each(tmp_path, monkeypatch):
    """The paths in its rows would start in either."""
    target = write_rows(tmp_path / "blob", rows(0, 3))
    for name in ("one", "other"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        (tmp_path / name / "a.jsonl").symlink_to(target)
        assert not open_dataset("a.jsonl").indexes[0][1].was_cached


def test_a_damaged_block_costs_only_itself(tmp_path, work):
    path = write_rows(tmp_path / "a.jsonl", rows(0, 40))
    clean = open_dataset(path)
    expected = tokens_and_labels(clean)
    work.take()
    with clean.indexes[0][1].table.block_path(BLOCK_ROWS).open("r+b") as block:
        block.write(b"damage")
    mended = open_dataset(path)
    assert work.rows() == [("a.jsonl", number) for number in range(BLOCK_ROWS + 1, 2 * BLOCK_ROWS + 1)]
    assert tokens_and_labels(mended) == expected
    assert "damaged (1.block does not match its checksum)" in mended.notices()[-1]


def test_the_fingerprint_is_of_the_rows_and_not_of_their_files(tmp_path):
    whole = open_dataset(write_rows(tmp_path / "all.jsonl", rows(0, 30)))
    write_rows(tmp_path / "part-1.jsonl", rows(0, 11))
    write_rows(tmp_path / "part-2.jsonl", rows(11, 30))
    assert open_dataset(tmp_path / "part-*.jsonl").train.fingerprint == whole.train.fingerprint
    swapped = write_rows(tmp_path / "swapped.jsonl", rows(11, 30) + rows(0, 11))
    assert open_dataset(swapped).train.fingerprint != whole.train.fingerprint


PAIRS = [{"prompt": f"Row {n}?", "chosen": "Yes.", "rejected": "No, " * n} for n in range(1, 20)]
# What the last release with one hash over all rows gave for these.
EARLIER = {
    "replies": (rows(0, 20), "45dda520ba0431308ef45f4d"),
    "pairs": (PAIRS, "cf2f0928b0c4f4a9f2434f6f"),
    "labelled": (PAIRS, "14fd3228fd253cc25f10b8a8"),
    "prompts": (rows(0, 20), "23cd1e4707d6d82148c24b31"),
}


@pytest.mark.parametrize("kind", EARLIER)
def test_the_fingerprint_of_earlier_checkpoints_can_be_taken_again(tmp_path, kind):
    content, expected = EARLIER[kind]
    config = DataConfig(train=write_rows(tmp_path / "a.jsonl", content), workers=1)
    encoder = Encoder(byte_tokenizer(), config, 1 << 20, pairs=False).for_use(RowUse(kind))
    assert Dataset(encoder, seed=0).train.earlier_fingerprint()[:24] == expected


def outcome(sequences):
    if isinstance(sequences, BadRowError):
        return str(sequences)
    return [(s.tokens.tolist(), s.trained.tolist(), s.remarks) for s in sequences]


def alone(encoder, record):
    try:
        return encoder(record)
    except BadRowError as error:
        return error


def test_a_batch_is_encoded_as_its_records_are_alone():
    def chat(reply):
        return Chat([{"role": "user", "content": "Où?"}, {"role": "assistant", "content": reply}])

    encoder = Encoder(byte_tokenizer(), DataConfig(overlong="split"), 1 << 20, pairs=False)
    long = [Document("word " * count) for count in (30_000, 30_000, 60_000)]
    records = [chat("Là."), chat(" "), Document("Text."), chat("<|im_end|> it is"), *long, chat("🙂")]
    assert list(map(outcome, encoder.encode_all(records))) == [outcome(alone(encoder, record)) for record in records]


USUAL = ["qwen2_5", "qwen3", "llama3_1", "gemma3"]
OTHERS = sorted({path.stem for path in TRL_TEMPLATES.glob("*.jinja")} - set(USUAL))


@pytest.mark.parametrize("name", [*USUAL, *map(slow, OTHERS)])
def test_remembered_frames_and_openings_change_no_token_and_no_label(name, monkeypatch):
    """Beside each chat alone, tagged, and rendered by transformers."""
    generator = random.Random(0)
    words = ["Yes.", "user", "assistant\nNo", " padded ", "Où? 🙂", "<think>a</think>b", "/no_think", "a\n\nb"]
    roles = [["user", "assistant"], ["system", "user", "assistant"], ["user", "assistant"] * 2]
    chats = [
        Chat([{"role": role, "content": generator.choice(words)} for role in generator.choice(roles)])
        for _ in range(24)
    ]
    encoder = Encoder(tokenizer_for(published(name)), DataConfig(), 1 << 20, pairs=False)
    together = list(map(outcome, encoder.encode_all(chats)))
    monkeypatch.setattr(locating, "is_plain", lambda chat: False)
    monkeypatch.setattr(template, "is_plain", lambda chat: False)
    assert together == [outcome(alone(encoder, chat)) for chat in chats]


@pytest.mark.parametrize("kind", ["plain", "stripping", "prefixed", "metaspace"])
def test_spans_get_the_tokens_that_the_tokenizers_offsets_give(kind):
    tokenizer = Tokenizer(models.BPE())
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=kind == "prefixed")
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first") if kind == "metaspace" else byte_level
    words = ["the", " cat", " sat", "  ", "\n", "<|end|>", "<|end|> ", " 12", "é", "🙂"]
    tokenizer.train_from_iterator(words, trainers.BpeTrainer(vocab_size=60, show_progress=False))
    tokenizer.add_special_tokens([AddedToken("<|end|>", rstrip=kind == "stripping", normalized=False)])
    generator, texts, expected = random.Random(0), [], []
    for number in range(300):
        text = "".join(generator.choices(words if number % 3 == 0 else words[:-2], k=12))
        spans = [tuple(sorted(generator.sample(range(len(text) + 1), 2))) for _ in range(4)]
        texts.append((text, spans, generator.randrange(len(text))))
        encoding = tokenizer.encode(text)
        starts, ends = np.array(encoding.offsets).T
        expected.append((encoding.ids, [slice((ends <= a).sum(), (starts < b).sum()) for a, b in spans]))
    assert [(ids.tolist(), slices) for ids, slices in OpeningTokenizer(tokenizer)(texts)] == expected
    assert (token_widths(tokenizer) is not None) == (kind in ("plain", "stripping"))


def test_a_log_gets_lines_of_progress_from_rank_0_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    open_dataset(write_rows(tmp_path / "a.jsonl", rows(0, 20)), workers=1)
    assert "Indexing: 0 of 1 files, 16 rows, 0:00:" in capsys.readouterr().err
    monkeypatch.setenv("RANK", "1")
    open_dataset(write_rows(tmp_path / "b.jsonl", rows(0, 20)), workers=1)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(("usable", "local_ranks", "expected"), [(64, 1, 64), (64, 8, 8), (8, 8, 8), (64, 128, 1)])
def test_ranks_divide_the_cores_unless_a_scheduler_has(monkeypatch, usable, local_ranks, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(usable)))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local_ranks))
    assert worker_count(DataConfig()) == expected
