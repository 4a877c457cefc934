"""Built-in scores, and how rows are read for rewards and for KTO."""

import asyncio
import json
import math

import jiwer
import pytest

from bridge.data.config import ColumnsConfig
from bridge.data.rows import BadRowError, FlatRow
from bridge.data.uses import RowUse, details_of
from bridge.errors import DataError
from bridge.scores import Group, Score, load_metrics, mean_scores, score_group
from bridge.scores.intervals import interval_of_difference, interval_of_mean


def scored(metric, reply, expected, calls=(), prompt="Ask.", **columns):
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    group = Group("a.jsonl, line 1", messages, isinstance(prompt, str), columns, expected, list(calls), [reply], [[1]])
    (scores,) = score_group(group, load_metrics([metric]))
    return scores


def score(*arguments, **options):
    (value,) = scored(*arguments, **options).values()
    return value.mean


@pytest.mark.parametrize(
    ("reply", "expected", "is_right"),
    [
        ("She has 3, then 1,200.", "So 3 x 400 = 1200.\n#### 1,200", True),
        ("It costs $18.00", "18", True),
        ("\\boxed{\\frac{1}{2}} of the 8", "0.5", True),
        ("#### 7\nQuestion 2", "7", True),
        ("<think>5</think>It is \N{MINUS SIGN}4.", "-4", True),
        ("a loss of -$5", "-5", True),
        ("10-4", "4", True),
        ("0.00001", "1e-05", True),
        ("1203", "1.203E+03", True),
        ("1203", "\uff11\uff12\uff10\uff13", True),
        ("#### Step 2\nThe answer is 42", "42", True),
        ("\\boxed{1{,}000}", "\\boxed{1,\\!000}", True),
        ("\\boxed{\\frac{-1}{2}}", "-0.5", True),
        ("3^2 = 9", "9", True),
        ("\\boxed{90^\\circ}", "90", True),
        ("\\boxed{2\\sqrt{3}}", "2", False),
        ("1,2,3", "3", True),
        ("12", "2", False),
        ("7 or 8", "7", False),
        ("<think>7</think>I cannot say.", "7", False),
        ("1/0", "1", False),
        ("9" * 50_000, "9", False),
    ],
)
def test_the_final_number(reply, expected, is_right):
    assert score("number", reply, expected) == is_right


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        ("blue", "no plain number"),
        (r"2\\sqrt{3}", "no plain number"),
        ("2,5", "several numbers"),
        ("1.234,5", "several"),
        ("1\xa0234", "several"),
    ],
)
def test_an_answer_that_is_not_one_number_names_its_row(answer, problem):
    with pytest.raises(DataError, match=rf"a\.jsonl, line 1: its answer .* {problem}"):
        score("number", "7", answer)


def test_exact_json_and_patterns():
    assert [score("exact", reply, "Paris") for reply in (" Paris\n", "<think>a</think>Paris", "paris")] == [1, 1, 0]
    replies = ['{"a": [1]}', " []\n", "7", '{"a": NaN}', '{"a": 1} and more', "[" * 100_000]
    assert [score("json", reply, None) for reply in replies] == [1, 1, 0, 0, 0, 0]
    assert [score("pattern:^<think>.*</think>", reply, None) for reply in ("<think>\n</think>a", "a")] == [1, 0]


def test_the_word_error_rate_is_that_of_the_whole_corpus():
    expected, written = ["the cat sat down", "yes", "go on"], ["The cat, sat.", "no no no", ""]
    rows = [scored("wer", *pair) for pair in zip(written, expected, strict=True)]
    assert mean_scores(rows)["wer"] == pytest.approx(jiwer.wer(expected, ["the cat sat", "no no no", ""]))


CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": "x y"}}}
HERMES = '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": "x y"}}\n</tool_call>'
XML = "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n</function>\n</tool_call>"
MISTRAL = '[TOOL_CALLS]add[ARGS]{"a": 2, "b": "x y"}'


@pytest.mark.parametrize(
    ("reply", "expected", "calls", "is_right"),
    [
        ('Sure.<tool_call>{"arguments":{"b":"x y","a":2.0},"name":"add"}</tool_call>', HERMES, [CALL], True),
        (HERMES.replace("2", '"2"'), HERMES, [CALL], False),
        (HERMES.replace("add", "sub"), HERMES, [CALL], False),
        (HERMES * 2, HERMES, [CALL], False),
        (HERMES[:-20], HERMES, [CALL], False),
        ('{"name": "add", "arguments": {"a": 2, "b": "x y"}}', HERMES, [CALL], False),
        (HERMES, HERMES, [], True),
        (XML.replace("\n", " \n"), XML, [CALL], True),
        (XML.replace("2", "3"), XML, [CALL], False),
        ('[TOOL_CALLS]add[ARGS]{"b":"x y","a":2}', MISTRAL, [CALL], True),
        (MISTRAL.replace("add", "sub"), MISTRAL, [CALL], False),
        ("Hello there.", "Hi.", [], True),
        (HERMES, "Hi.", [], False),
    ],
)
def test_tool_calls_in_each_spelling(reply, expected, calls, is_right):
    assert score("tool_call", reply, expected, calls) == is_right


def test_a_function_is_called_as_trl_calls_it():
    seen = []

    async def judge(prompts, completions, topic, **others):
        seen.append((prompts, completions, topic, others["expected"]))
        return [0.25]

    chat = [{"role": "user", "content": "Ask."}]
    assert scored(judge, "Said.", "Meant.", topic="sea") == scored(judge, "Said.", None, prompt=chat, topic=None)
    assert seen == [
        (["Ask."], ["Said."], ["sea"], ["Meant."]),
        ([chat], [[{"role": "assistant", "content": "Said."}]], [None], [None]),
    ]


def test_async_functions_share_a_loop_even_inside_a_running_one():
    loops = set()

    async def judge(completions):
        loops.add(asyncio.get_running_loop())
        return [1]

    async def as_in_a_notebook():
        return score(judge, "a", None)

    assert asyncio.run(as_in_a_notebook()) == score(judge, "a", None) == 1
    assert len(loops) == 1


def test_intervals_have_the_width_of_the_binomial_and_use_the_pairing():
    scores = [Score(row % 4 == 0) for row in range(400)]
    margin = 1.96 * math.sqrt(0.25 * 0.75 / 400)
    assert interval_of_mean(scores) == pytest.approx((0.25 - margin, 0.25 + margin), abs=0.006)
    assert interval_of_difference([(each, Score(each.total + 0.01)) for each in scores]) == pytest.approx((0.01, 0.01))


def read(kind, row, **columns):
    return details_of(RowUse(kind).read(row, ColumnsConfig(**columns), None, False)[0])


ASKED = {"role": "user", "content": "2 + 2?"}
ANSWERED = {"role": "assistant", "content": "4"}


@pytest.mark.parametrize(
    ("row", "columns", "expected"),
    [
        ({"prompt": "2 + 2?"}, {}, None),
        ({"Question": "2 + 2?", "Answer": 4}, {}, "4"),
        ({"problem": "2 + 2?", "solution": "4", "label": False}, {}, "4"),
        ({"prompt": [ASKED], "completion": [ANSWERED]}, {}, "4"),
        ({"prompt": "2 + 2?", "chosen": "4", "rejected": "5"}, {}, "4"),
        ({"messages": [ASKED, ANSWERED]}, {}, "4"),
        ({"messages": [ASKED], "ground_truth": "4"}, {}, "4"),
        ({"ask": "2 + 2?", "say": "4", "answer": "no"}, {"prompt": "ask", "response": "say"}, "4"),
        ({"prompt": "Maths", "input": "2 + 2?", "output": "4"}, {}, "4"),
        ({"prompt": "2 + 2?", "answer": [2, 2]}, {}, None),
        (FlatRow(prompt=json.dumps([ASKED]), answer="4"), {}, "4"),
        ([ASKED], {}, None),
    ],
)
def test_the_model_sees_the_prompt_and_never_the_answer(row, columns, expected):
    details = read("prompts", row, **columns)
    assert details.prompt == [ASKED]
    assert (details.reply and details.reply["content"]) == expected


def test_a_reward_gets_the_other_columns_under_their_own_names():
    row = {"prompt": "Go.", "system": "Be brief.", "Test Cases": [[1, 2]], "note": math.nan}
    details = read("prompts", row)
    assert [message["role"] for message in details.prompt] == ["system", "user"]
    assert details.columns == {"system": "Be brief.", "Test Cases": [[1, 2]], "note": None}


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        ("prompts", {"ask": "?"}, "has no prompt; its filled columns are 'ask'"),
        ("prompts", {"text": "Once."}, "is no chat"),
        ("prompts", {"messages": [ANSWERED]}, "no message for the model to answer"),
        ("prompts", {"prompt": "?", "answer": "4", "say": None}, None),
        ("labelled", {"prompt": "?", "completion": "4"}, "has no column label"),
        ("labelled", {"prompt": "?", "completion": "4", "label": 3}, "write true or false"),
        ("replies", {"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "Give them unshifted"),
        ("replies", {"input_ids": [1, -2, 3]}, "they are negative"),
        ("replies", {"input_ids": [1, 2, 3, 4], "position_ids": [0, 1, 0, 1]}, "is packed already"),
    ],
)
def test_rows_that_would_teach_wrongly_are_refused(kind, row, message):
    with pytest.raises(BadRowError, match=message):
        read(kind, row, **({} if message else {"response": "say"}))


def test_a_column_that_the_model_does_not_see_is_named():
    _, leftovers = RowUse("prompts").read(
        {"context": "c", "question": "q", "answer": "a"}, ColumnsConfig(), None, False
    )
    assert leftovers.notes == ["the model does not see the column 'context'; only your own scores can use it"]


@pytest.mark.parametrize("kind", ["prompts", "labelled"])
def test_an_unwanted_reply_is_not_the_right_answer(kind):
    assert read(kind, {"prompt": "?", "completion": "BAD", "label": False}).labels == [False]
    group = Group("a", [ASKED], True, {}, None, [], ["BAD"], [[1]], has_only_a_bad_reply=True)
    assert score_group(group, load_metrics(["exact", "json"])) == [{"json": Score(0)}]


def test_labels_as_spreadsheets_save_them_and_as_pairs():
    assert read("labelled", FlatRow(prompt="?", completion="4", Label="FALSE")).labels == [False]
    assert read("labelled", {"messages": [ASKED, ANSWERED], "kto_tag": 1}).labels == [True]
    assert read("labelled", {"prompt": "?", "chosen": "4", "rejected": "5"}).labels == [True, False]
