"""Rows as other stacks write them. Each must give the record of its plain spelling, or a message that says why not."""

import json

import pytest

from bridge.data.config import ColumnsConfig, DataConfig
from bridge.data.record_indexer import RecordIndexer
from bridge.data.records import as_row, recognise
from bridge.data.rows import BadRowError, origin_of
from bridge.data.scan import Findings, Unused
from bridge.data.sources import File
from bridge.models.language.tiny import write_rows
from harness.data import open_dataset, sequences_of
from harness.templates import FAULTS, published, tokenizer_for, trained_runs

ROWS = FAULTS / "rows"
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}, "required": ["port"]}
TIDE = [{"type": "function", "function": {"name": "tide", "description": "Next high tide.", "parameters": PORT}}]


def read(path, media=False):
    findings = Findings()
    file, indexer, unused, records = File(path), RecordIndexer(DataConfig(), media), Unused(), []
    for row in indexer.rows(file, findings.notices.append):
        findings.rows += 1
        reading = indexer.read(file, row)
        if isinstance(reading, BadRowError):
            findings.refuse(f"{origin_of(file.place, row.number)}: {reading}")
        else:
            records.append(reading.record)
            unused.add(**vars(reading.leftovers))
    findings.notices += unused.notices()
    return records, findings


def user(text):
    return {"role": "user", "content": text}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


def result(text):
    return {"role": "tool", "content": text}


def calls(*ports, **more):
    made = [{"type": "function", "function": {"name": "tide", "arguments": {"port": port}}} for port in ports]
    return reply("", tool_calls=made, **more)


def chat(*messages, **more):
    return {"messages": list(messages), **more}


def pair(prompt, chosen, rejected):
    return {"prompt": [user(prompt)], "chosen": [reply(chosen)], "rejected": [reply(rejected)]}


JSON_CHAT = '[{"role": "user", "content": "hi"}, {"role":"assistant","content":"yo"}]'
READ = {
    "loss-flags.jsonl": [chat(user("Two and two?"), reply("Five.", weight=0), user("Try again."), reply("Four."))] * 2,
    "call-weight.jsonl": [
        chat(
            user("Tide at Dover?"),
            calls("Nowhere", weight=0),
            result("unknown port"),
            calls("Dover"),
            result("noon"),
            reply("At noon."),
        )
    ],
    "call-parameters.jsonl": [chat(user("Tide at Hull?"), calls("Hull"))] * 2,
    "history.jsonl": [chat(user("Name a fruit."), reply("A cherry."), user("And its colour?"), reply("Red."))],
    "functions.jsonl": [chat(user("Tide at Hull?"), calls("Hull"), tools=TIDE)],
    "bare-tools.jsonl": [
        chat(
            user("Tides at Hull and Dover?"),
            calls("Hull", "Dover"),
            result("one"),
            result("noon"),
            reply("One and noon."),
            tools=TIDE,
        )
    ],
    "json-answer.jsonl": [chat(user("Write a chat as JSON"), reply(JSON_CHAT))],
    "json-prompt.jsonl": [chat(user('[{"role": "user", "content": "hi"}] is this valid JSON?'), reply("yes"))],
    "value-parts.jsonl": [chat(user("Hello"), reply("Good day."))],
    "hh.jsonl": [pair("hi", "yo", "no")],
    "openai-dpo.jsonl": [pair("a", "b", "c")],
    "lists.jsonl": [chat(user("a"), reply("b"))],
    "alpaca-nan.jsonl": [chat(user("Hi"), reply("yo"))],
    "cp1252-de.csv": [chat(user("Größe?"), reply("Er sagte „Gruß“ für dich"))],
    "cp1252-fr.csv": [chat(user("Un café ?"), reply("«\xa0OUI, CAFÉ\xa0» dit-il"))],
}
REFUSED = {
    "msg-keys.jsonl": ["line 1: message 2 has the key 'wieght'"],
    "kto.jsonl": ["line 1: has the label False"],
    "pref-diffprompt.jsonl": ["line 1: chosen and rejected have different prompts"],
    "tsv-swallow.tsv": ["line 2: a quote opens a cell that runs on to line 4"],
    "alpaca-missing.jsonl": ["line 2: has no instruction", "line 3: has the column 'instructon'"],
    "gbk.csv": ["data.encoding"],
}


@pytest.mark.parametrize("name", READ)
def test_rows_that_are_read(name):
    records, findings = read(ROWS / name)
    assert findings.bad_examples == []
    assert list(map(as_row, records)) == READ[name]


@pytest.mark.parametrize("name", REFUSED)
def test_rows_that_are_refused(name):
    _, findings = read(ROWS / name)
    for refusal, expected in zip(findings.bad_examples, REFUSED[name], strict=True):
        assert expected in refusal


@pytest.mark.parametrize("name", ["m-inmsg", "m-file_name", "m-caption"])
def test_media_are_used_wherever_a_row_names_them(name):
    (record,), _ = read(ROWS / f"{name}.jsonl", media=True)
    assert [item.location for item in record.media] == [ROWS / "img/a.png"]
    assert record.messages[-1] in (reply("Tom"), reply("A cat"))


@pytest.mark.parametrize(
    "flag",
    [
        {"loss": False},
        {"loss_weight": 0.0},
        {"loss_scale": "0"},
        {"loss_mask": 0},
        {"training": False},
        {"masked": True},
    ],
    ids=str,
)
def test_a_flag_keeps_a_turn_out_of_the_loss(tmp_path, flag):
    tokenizer = tokenizer_for(published("qwen2_5"))
    path = write_rows(tmp_path / "a.jsonl", [chat(user("a"), reply("wrong", **flag), user("b"), reply("right"))])
    (sequence,) = sequences_of(open_dataset(path, tokenizer=tokenizer))
    assert trained_runs(tokenizer, sequence) == ["right<|im_end|>"]


@pytest.mark.parametrize(
    ("said", "message"),
    [
        (reply("a", loss_weight=0.5), "only 0 and 1"),
        (reply("a", loss=True, masked=True), "disagree"),
        (reply("a", train_detail=[{"begin": 0}]), "It may say what is trained"),
        (reply([{"type": "text", "text": "a", "loss": False}]), "It may say what is trained"),
        (reply("a", thought="b"), "reasoning_content"),
        (reply("a", toolcalls=[{"name": "f"}]), "Did you mean tool_calls"),
        (reply("", tool_calls=[{"name": "f", "kwargs": {"a": 1}}]), "Name it arguments"),
        (reply("a", ignore=True), "It may say what is trained"),
        (reply("", tool_calls=[{"name": ""}]), "no function name"),
        (calls("Hull", function_call={"name": "other"}), "not among its tool_calls"),
        (reply("a", reasoning="b", reasoning_content="c"), "two keys"),
        (reply("a", images=["a.png"]), "text alone"),
    ],
)
def test_a_key_that_could_teach_wrongly_is_refused(said, message):
    with pytest.raises(BadRowError, match=message):
        recognise(chat(user("q"), said), ColumnsConfig())


@pytest.mark.parametrize(
    ("said", "plainly"),
    [
        (result([1, 2]), result("[1, 2]")),
        (result([{"text": "é", "score": 2}]), result('[{"text": "é", "score": 2}]')),
        (result([{"type": "text", "text": "a"}, {"text": "b"}]), result("ab")),
        (reply("a", reasoning="b", reasoning_content="b"), reply("a", reasoning_content="b")),
        (calls("Hull", function_call={"name": "tide", "arguments": '{"port": "Hull"}'}), calls("Hull")),
    ],
)
def test_a_message_gives_its_plain_spelling(said, plainly):
    record, _ = recognise(chat(user("q"), said), ColumnsConfig())
    assert record.messages[1] == plainly


def test_a_column_with_a_flag_for_each_message():
    messages = [user("a"), reply("wrong"), user("b"), reply("right")]
    record, _ = recognise(chat(*messages, loss_mask=[0, 0, 0, 1]), ColumnsConfig())
    assert record.messages == [user("a"), reply("wrong", weight=0), user("b"), reply("right")]
    with pytest.raises(BadRowError, match="for each of the 4 messages"):
        recognise(chat(*messages, loss_mask=[0, 1]), ColumnsConfig())


def test_other_unknown_keys_are_named(tmp_path):
    asked = user([{"type": "text", "text": "a", "cache_control": "x"}]) | {"lang": "en"}
    called = reply("", tool_calls=[{"name": "f", "arguments": {"a": 1}, "status": "done"}])
    _, findings = read(write_rows(tmp_path / "a.jsonl", [chat(asked, called)]))
    assert findings.notices == ["keys inside messages not used: cache_control, lang, status"]


def test_each_list_of_messages_is_a_row(tmp_path):
    chats = [[user(f"q{n}"), reply(f"a{n}")] for n in range(3)]
    (tmp_path / "a.json").write_text(json.dumps(chats))
    for path in (write_rows(tmp_path / "a.jsonl", chats), tmp_path / "a.json"):
        assert [record.messages for record in read(path)[0]] == chats


def test_rows_of_an_array_are_named_by_their_number(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": "a"}, {"text": ""}, {"text": "c"}, 4]))
    places = [refusal.partition(": ")[0] for refusal in read(tmp_path / "a.json")[1].bad_examples]
    assert places == [f"{tmp_path}/a.json, row {number}" for number in (2, 4)]
