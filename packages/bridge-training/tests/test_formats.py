"""The same chats give the same tokens however they were saved, or else a message that says why not."""

import csv
import gzip
import io
import json
import os
import pickle
import random
import subprocess
import sys
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bridge.data.formats import json_rows, text
from bridge.data.rows import ReadOptions
from bridge.errors import DataError
from bridge.models.language.tiny import CHATML, byte_tokenizer, write_rows
from harness.data import open_dataset, sequences_of, tokens_and_labels, write_tar

AWKWARD = [
    'He said "no", twice; then\tleft',
    "two\nlines",
    "café – naïve €5",
    "007",
    "1.50",
    "null",
    "[1, 2]",
    " padded ",
    "a|b",
]
PAIRS = [(f"Question {n}: {AWKWARD[n % 9]}?", AWKWARD[n * 4 % 9]) for n in range(50)]


def turns(question, answer, role="role", content="content", user="user", assistant="assistant"):
    return [{role: user, content: question}, {role: assistant, content: answer}]


SHAPES = {
    "messages": lambda q, a: {"messages": turns(q, a)},
    "typed": lambda q, a: {"messages": turns(*([{"type": "text", "text": t}] for t in (q, a)))},
    "wrapped": lambda q, a: {"conversation": {"messages": turns(q, a)}},
    "sharegpt": lambda q, a: {"conversations": turns(q, a, "from", "value", "human", "gpt")},
    "shouting": lambda q, a: {" Messages ": turns(q, a, "Role", " CONTENT", "User ", "ASSISTANT")},
    "conversational": lambda q, a: {"prompt": turns(q, a)[:1], "completion": turns(q, a)[1:]},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "question": lambda q, a: {"Question": q, "Answer ": a},
}


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_table(rows, **dialect):
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n", **dialect)
    writer.writerow(rows[0])
    writer.writerows([v if isinstance(v, str) else json.dumps(v) for v in row.values()] for row in rows)
    return out.getvalue()


def write_arrow(path, rows, opener):
    table = pa.Table.from_pylist(rows)
    with opener(path, table.schema) as writer:
        writer.write_table(table)


CONTAINERS = {
    "a.jsonl": lambda path, rows: path.write_text(as_lines(rows)),
    "a.json": lambda path, rows: path.write_text(json.dumps(rows, indent=2)),
    "array.jsonl": lambda path, rows: path.write_text(json.dumps(rows)),
    "indented.jsonl": lambda path, rows: path.write_text("\n".join(json.dumps(row, indent=2) for row in rows)),
    "a.csv": lambda path, rows: path.write_text(as_table(rows)),
    "a.tsv": lambda path, rows: path.write_text(as_table(rows, delimiter="\t")),
    "a.jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress(as_lines(rows).encode())),
    "a.csv.zst": lambda path, rows: path.write_bytes(pa.compress(as_table(rows).encode(), "zstd", asbytes=True)),
    "a.parquet": lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path),
    "file.arrow": lambda path, rows: write_arrow(path, rows, pa.ipc.new_file),
    "stream.arrow": lambda path, rows: write_arrow(path, rows, pa.ipc.new_stream),
    "saved": lambda path, rows: datasets.Dataset.from_list(rows).save_to_disk(path),
    "a.tar": lambda path, rows: write_tar(path, {f"{n}.json": json.dumps(r).encode() for n, r in enumerate(rows)}),
}
SAVES = {
    "bom": lambda s: s.encode("utf-8-sig"),
    "utf-16": lambda s: s.encode("utf-16"),
    "utf-16-be-without-mark": lambda s: s.encode("utf-16-be"),
    "windows": lambda s: s.replace("\n", "\r\n").encode("cp1252"),
    "old-mac": lambda s: s.replace("\n", "\r").encode(),
    "blank-lines": lambda s: f"\n{s}\n \n".encode(),
    "no-final-newline": lambda s: s.removesuffix("\n").encode(),
}
FLAT = [SHAPES["completion"](*pair) for pair in PAIRS]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    dataset = open_dataset(write_rows(tmp_path_factory.mktemp("clean") / "a.jsonl", FLAT))
    ids = [byte_tokenizer().apply_chat_template(turns(*pair), return_dict=False) for pair in PAIRS]
    assert [sequence.tokens.tolist() for sequence in sequences_of(dataset)] == ids
    return tokens_and_labels(dataset)


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_shape_in_every_container(tmp_path, expected, container):
    for name, shape in SHAPES.items():
        CONTAINERS[container](path := tmp_path / f"{name}-{container}", [shape(*pair) for pair in PAIRS])
        assert tokens_and_labels(open_dataset(path)) == expected, name


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("chunk_bytes", [61, 1 << 20])
def test_encodings_and_line_endings(tmp_path, expected, monkeypatch, save, chunk_bytes):
    monkeypatch.setattr(text, "CHUNK_BYTES", chunk_bytes)
    texts = {
        "a.jsonl": as_lines(FLAT),
        "a.csv": as_table(FLAT),
        "a.json": json.dumps(FLAT, indent=1, ensure_ascii=False),
    }
    for name, content in texts.items():
        (tmp_path / name).write_bytes(SAVES[save](content))
        assert tokens_and_labels(open_dataset(tmp_path / name)) == expected, name


@pytest.mark.parametrize("top", ["", "sep=;\n", "Support chats, March\n\n", "Answer;;\n;;\n"])
def test_semicolons_and_titles(tmp_path, expected, top):
    (tmp_path / "a.csv").write_text(top + as_table(FLAT, delimiter=";") + ";\n")
    dataset = open_dataset(tmp_path / "a.csv")
    assert tokens_and_labels(dataset) == expected
    assert any("header is on line" in notice for notice in dataset.notices()) == bool(top)


def test_folders_globs_lists_and_the_hub_loader(tmp_path, expected):
    (folder := tmp_path / "data [1]" / "more").mkdir(parents=True)
    parts = [write_rows(folder.parent / "a.jsonl", FLAT[:20]), write_rows(folder / "b.jsonl", FLAT[20:])]
    (folder.parent / "README.md").write_text("About")
    for source in (folder.parent, f"{tmp_path}/**/*.jsonl", parts):
        assert tokens_and_labels(open_dataset(source)) == expected
    assert "README.md" in open_dataset(folder.parent).notices()[0]

    (tmp_path / "hub").mkdir()
    pq.write_table(pa.Table.from_pylist(FLAT), tmp_path / "hub/train.parquet")
    assert tokens_and_labels(open_dataset(f"hf://{tmp_path}/hub")) == expected


def test_spaces_after_delimiters(tmp_path):
    (tmp_path / "a.csv").write_text('prompt, completion\n"a, b", "c,d"\n')
    clean = write_rows(tmp_path / "b.jsonl", [{"prompt": "a, b", "completion": "c,d"}])
    assert tokens_and_labels(open_dataset(tmp_path / "a.csv")) == tokens_and_labels(open_dataset(clean))


def test_an_unquoted_comma_in_a_sentence_is_text_only_if_that_settles_the_row(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion\nWell, is it?,Yes, it is\n")
    clean = write_rows(tmp_path / "b.jsonl", [{"prompt": "Well, is it?", "completion": "Yes, it is"}])
    dataset = open_dataset(tmp_path / "a.csv")
    assert tokens_and_labels(dataset) == tokens_and_labels(open_dataset(clean))
    assert "such as line 2, ', ' was read as text" in dataset.notices()[0]
    (tmp_path / "a.csv").write_text("prompt,completion\nWell, is it?, Yes\n")
    with pytest.raises(DataError, match="has 3 cells"):
        open_dataset(tmp_path / "a.csv")


def test_an_empty_file_among_others_is_reported(tmp_path):
    write_rows(tmp_path / "a.jsonl", FLAT)
    (tmp_path / "b.csv").write_text("prompt,completion\n")
    assert open_dataset(tmp_path).notices() == [f"{tmp_path}/b.csv has no rows"]


@pytest.mark.parametrize("prefix", ["", "hf://"])
def test_columnar_tool_calls_get_no_arguments_from_other_rows(tmp_path, prefix):
    calls = [[{"function": {"name": "f", "arguments": {name: 1}}}] for name in "xy"]
    rows = [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": c}]} for c in calls]
    tokenizer = byte_tokenizer(chat_template=CHATML.replace("content", "content ~ (message.tool_calls or []) | tojson"))
    (tmp_path / "table").mkdir()
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "table/train.parquet")
    clean = open_dataset(write_rows(tmp_path / "a.jsonl", rows), tokenizer=tokenizer)
    assert tokens_and_labels(open_dataset(f"{prefix}{tmp_path}/table", tokenizer=tokenizer)) == tokens_and_labels(clean)


def test_a_cell_that_looks_like_a_header_is_a_cell(tmp_path):
    (tmp_path / "a.csv").write_text('id,text\n1,a\n2,"fields:\nid,prompt,response\nend"\n')
    assert len(open_dataset(tmp_path / "a.csv").train) == 2


def test_a_stray_quote_costs_one_row_and_worse_damage_is_spelled_out(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tcompletion\na\tb\n"Hi" he said\tc\nd\te\n')
    assert len(open_dataset(tmp_path / "a.tsv", max_bad_rows=1).train) == 2
    (tmp_path / "a.json").write_bytes(b"[" + GOOD + b"{,}," + GOOD + b"]")
    assert "after its first 1 rows was skipped" in open_dataset(tmp_path / "a.json", max_bad_rows=1).notices()[0]


def test_training_on_held_out_files_is_noted(tmp_path):
    _, held = (write_rows(tmp_path / name, FLAT) for name in ("train.jsonl", "test.jsonl"))
    by_name, by_identity = open_dataset(tmp_path, validation=held).notices()
    assert "held-out data are trained on: test.jsonl" in by_name
    assert "is also trained on" in by_identity


def test_numbers_keep_their_spelling(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"question": 12, "answer": 1.50}\n{"question": 0, "answer": 1e3}\n')
    strings = write_rows(
        tmp_path / "b.jsonl", [{"question": "12", "answer": "1.50"}, {"question": "0", "answer": "1e3"}]
    )
    assert tokens_and_labels(open_dataset(tmp_path / "a.jsonl")) == tokens_and_labels(open_dataset(strings))


@pytest.mark.parametrize("chunk_bytes", [7, 1 << 20])
def test_an_array_gives_what_its_rows_give_as_lines(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(text, "CHUNK_BYTES", chunk_bytes)
    rows = [
        '{"instruction": "a", "input": NaN, "output": 1e3}',
        '{"instruction": "}, {\\"\\\\", "output": -0.00000010, "score": -Infinity}',
        '{"instruction": "\\ud83d\\ude42 ]", "output": 123456789012345678901234567890}',
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(rows))
    (tmp_path / "a.json").write_text(f"[{', '.join(rows)}]")
    array = open_dataset(tmp_path / "a.json")
    assert tokens_and_labels(array) == tokens_and_labels(open_dataset(tmp_path / "a.jsonl"))
    assert array.train.take(2, 1)[0].origin == f"{tmp_path}/a.json, row 3"


def test_a_stray_byte_costs_one_row(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(GOOD + b'{"prompt": "\xe9", "completion": "b"}')
    with pytest.raises(DataError, match="line 2: holds bytes that are not UTF-8"):
        open_dataset(tmp_path / "a.jsonl", encoding="utf-8")
    assert len(open_dataset(tmp_path / "a.jsonl", encoding="utf-8", max_bad_rows=1).train) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_sample_that_tells_the_encoding_may_end_anywhere(tmp_path, monkeypatch, encoding):
    content = "Un café, s'il vous plaît 🙂 日本語の文章です。\n" * 40
    (tmp_path / "a.txt").write_text(content, encoding)
    monkeypatch.setattr(text, "SAMPLE_CHUNKS", 1)
    for size in range(500, 570):
        monkeypatch.setattr(text, "CHUNK_BYTES", size)
        assert "".join(text.text_chunks(tmp_path / "a.txt", ReadOptions())) == content


def test_utf8_full_of_symbols_is_not_taken_for_windows_text(tmp_path):
    sums = (
        "A ticket to the harbour museum costs €12, so two of them cost €12*2=€24 in all, and the ferry adds €3+€3=€6.\n"
    )
    for count in range(0, 40, 4):
        content = sums + "That is the whole sum.\n" * count
        (tmp_path / "a.txt").write_text(content, "utf-8")
        assert "".join(text.text_chunks(tmp_path / "a.txt", ReadOptions())) == content


def test_windows_text_whose_first_accent_comes_late(tmp_path):
    content = "A plain line of text.\n" * 100_000 + "Un café.\n"
    (tmp_path / "a.txt").write_text(content, "cp1252")
    assert "".join(text.text_chunks(tmp_path / "a.txt", ReadOptions())) == content


def test_lines_are_the_same_wherever_chunks_end():
    generator = random.Random(0)
    for _ in range(500):
        chunks = ["".join(generator.choices("a\r\n", k=generator.randint(0, 3))) for _ in range(5)]
        assert list(text.split_lines(chunks, Path())) == "".join(chunks).splitlines(keepends=True)


@pytest.mark.slow
def test_a_long_document_needs_little_more_memory_than_its_tokens(tmp_path):
    """In a process of its own, whose peak includes the tokenizer's."""
    script = """if True:
        import sys
        from harness.data import open_dataset
        for path in sys.argv[1:]:
            open_dataset(path, overlong="split")
            print(int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) >> 10)
    """
    paths = [write_rows(tmp_path / f"{n}.jsonl", [{"text": "Some words. " * n}]) for n in (1, 1_000_000)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", script, *paths], env=environment)
    short_mib, long_mib = map(int, printed.split())
    assert long_mib - short_mib < 500


def test_only_line_feeds_and_returns_end_a_line(tmp_path):
    (tmp_path / "a.jsonl").write_text(as_lines([{"text": "one\u2028two\x85three"}]))
    assert len(open_dataset(tmp_path / "a.jsonl").train) == 1


GOOD = b'{"prompt": "caf\xc3\xa9", "completion": "b"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + b'\n{"prompt": "a", \n', r"a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b'{"prompt": "a",\n' + GOOD, r"line 1: not valid JSON"),
        ("a.jsonl", b'{"prompt": "\\ud83d", "completion": "b"}', "line 1: holds invalid Unicode"),
        ("a.jsonl", b'{"prompt": "a", "prompt": "b", "completion": "c"}', "'prompt' appears twice"),
        ("a.jsonl", b'{"prompt": "a", "completion": NaN}', "marks a missing value"),
        ("a.jsonl", b'{"prompt": "a", "completion": null}', "'completion' is null"),
        ("a.jsonl", b'{"prompt": "a", "completion": " "}', "'completion' is empty"),
        ("a.jsonl", b'{"instruction": null, "input": "a", "output": "b"}', "'instruction' is null"),
        ("a.json", b'{"data": [' + GOOD.strip() + b"]}", "under the key 'data'"),
        ("a.json", b'{"prompt": {"0": "a"}, "completion": {"0": "b"}}', "orient="),
        ("a.jsonl", b'{"role": "user", "content": "a"}', "is a single message"),
        ("a.json", b"[" + GOOD + b', {"prompt": "a", "prompt": "b"}]', "row 2: the key 'prompt' appears twice"),
        ("a.json", b'[{"prompt": "\\ud83d!", "completion": "b"}]', "row 1: holds invalid Unicode"),
        ("a.json", b'[{"prompt": 1 2, "completion": "b"}]', "row 1: not valid JSON"),
        ("a.json", b"[" + GOOD + b', {"prompt": "a', "row 2: a bracket or a quote is never closed"),
        ("a.csv", b"messages\n\"[{'role': 'user', 'content': 'a'}]\"\n", "json.dumps"),
        ("a.jsonl", b'"text"', "should be an object"),
        ("a.jsonl", b'{"request": "a", "response": "b"}', r"'request', 'response'.*data.columns.prompt=NAME"),
        ("a.jsonl", b'{"prompt": "a", "completion": "b", "question": "c", "answer": "d"}', "several shapes"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "a"}]}', "no assistant reply"),
        ("a.jsonl", b'{"messages": [{"role": "narrator", "content": "a"}]}', "unknown role 'narrator'"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "text alone"),
        ("a.jsonl", b'{"prompt": "a", "chosen": "b", "rejected": "c"}', "use the dpo recipe"),
        ("a.jsonl", b'{"a": ' * 70 + b"1" + b"}" * 70, "limit of 64 levels"),
        ("a.jsonl", b'{"a": ' * 200_000, "limit of 64 levels"),
        ("a.json", b"[" * 200_000, "limit of 64 levels"),
        ("a.json", b"[\n" + GOOD + b",\n" + GOOD, "never closed"),
        ("a.json", b"[\n" + GOOD + GOOD + b"]", "row 2: expected a comma"),
        ("a.jsonl", b"", "it is empty"),
        ("a.jsonl.gz", gzip.compress(GOOD * 999, mtime=0)[:-20], "cannot be read"),
        ("a.csv", b"prompt,completion\na,b\na,b,c\n", "line 3: has 3 cells"),
        ("a.csv", b'prompt,completion\n"a\nb",c\n"open,d\ne,f\n', "line 4: unexpected end of data"),
        ("a.csv", b"prompt,completion\na,b\nprompt,completion\n", "line 3: repeats the header"),
        ("a.csv", b"prompt,Prompt,completion\na,b,c\n", "two columns are named 'prompt'"),
        ("a.csv", "prompt,completion\nПривет,мир\n".encode("cp1251"), "data.encoding"),
        ("a.csv", b"PK\x03\x04", "Excel workbook"),
        ("a.parquet", GOOD, "cannot be read"),
        ("a.tar", GOOD, "cannot be read"),
        ("a.xlsx", GOOD, "Bridge reads .jsonl"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        open_dataset(tmp_path / name)


@pytest.mark.parametrize("opening", [GOOD + b'{"text": "', b'[\n{"text": "'])
def test_an_endless_line_is_refused_without_being_read(tmp_path, monkeypatch, opening):
    read = []

    def endless(path):
        yield opening
        while True:
            read.append(1)
            yield b"x" * 1000

    monkeypatch.setattr(text, "_byte_chunks", endless)
    for module in (text, json_rows):
        monkeypatch.setattr(module, "MAX_ROW_SIZE", 100_000)
    (tmp_path / "a.jsonl").touch()
    with pytest.raises(DataError, match=r"(line 2|row 1): longer than the limit of 64 MiB"):
        open_dataset(tmp_path / "a.jsonl")
    assert len(read) < 300


def test_a_cut_shard_is_not_taken_for_a_short_one(tmp_path):
    path = write_tar(tmp_path / "a.tar", {f"{n}.json": GOOD for n in range(4)})
    path.write_bytes(path.read_bytes()[:2048])
    with pytest.raises(DataError, match="cut short"):
        open_dataset(path)


def test_a_pickle_in_a_shard_is_never_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    with pytest.raises(DataError, match=r"0\.pickle is neither JSON nor text"):
        open_dataset(write_tar(tmp_path / "a.tar", {"0.pickle": pickle.dumps(Trap())}))
    assert not (tmp_path / "ran").exists()
