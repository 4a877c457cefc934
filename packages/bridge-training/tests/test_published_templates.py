"""The rule, on the templates that models are published with. transformers and TRL are the oracles."""

import json
import re
from itertools import takewhile

import pytest

from bridge.data.config import ColumnsConfig
from bridge.data.index import Sample
from bridge.data.rows import BadRowError
from bridge.data.uses import RowUse, details_of
from bridge.errors import ConfigError
from bridge.models.language.answering import _group
from bridge.models.language.generation.requests import Reply
from bridge.scores import load_metrics, score_group
from harness.data import open_dataset, sequences_of
from harness.templates import FAULTS, TRL_TEMPLATES, encode, encoder_for, published, tokenizer_for, trained_runs

STOP_TOKENS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>", "<｜tool▁outputs▁begin｜>"],
    "diffusion_gemma|gemma4": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama": ["<|eot_id|>"],
    "llava_next|mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "olmo": ["<|im_end|>", "</s>"],
    "phi3|phi4_mini": ["<|end|>"],
    "": ["<|im_end|>"],
}
OTHER_TEXT = ("gemma4_v7", "gemma4_v8", "gemma4_v9", "olmo3_instruct")
"""Their twins write every chat otherwise, so there are no two masks to compare."""
QUICK = {"gemma4_v5", "glm4_7", "gptoss", "llava_next", "qwen3"}
NAMES = sorted(path.stem for path in TRL_TEMPLATES.glob("*.jinja"))
TWINNED = [name for name in NAMES if f"{name}_training" in NAMES]


def sweep(names):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in names]


def says(role, text, **more):
    return {"role": role, "content": text, **more}


def calls(*numbers, text=""):
    made = [
        {"id": f"callnum0{n}", "type": "function", "function": {"name": "tide", "arguments": {"port": f"Own{n}0"}}}
        for n in numbers
    ]
    return says("assistant", text, tool_calls=made)


def result(number):
    return says("tool", f"Foreign{number}0", tool_call_id=f"callnum0{number}", name="tide")


PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Foreign99", "parameters": PORT}}]
ASK, ASK_AGAIN = says("user", "Foreign01"), says("user", "Foreign02")
REPLY, REPLY_AGAIN = says("assistant", "Own01"), says("assistant", "Own02")
CHATS = {
    "plain": ([ASK, REPLY], None),
    "multi-turn": ([says("system", "Foreign00"), ASK, REPLY, ASK_AGAIN, REPLY_AGAIN], None),
    "reasoning": ([ASK, REPLY, ASK_AGAIN, REPLY_AGAIN | {"reasoning_content": "Own03"}], None),
    "tool": ([ASK, calls(1), result(1), REPLY, ASK_AGAIN, calls(2)], TOOLS),
    "tool without schemas": ([ASK, calls(1), result(1), REPLY], None),
    "parallel": ([ASK, calls(1, 2), result(1), result(2), REPLY], TOOLS),
}


def words(kind, value):
    return set(re.findall(rf"{kind}\d\d", str(value)))


def in_transformers(tokenizer, messages, tools, **options):
    """None where it refuses the chat."""
    try:
        return tokenizer.apply_chat_template(messages, tools=tools, **{"tokenize": False} | options)
    except Exception:
        return None


def without_clock(template):
    """So that midnight cannot come between Bridge and its oracle."""
    return re.sub(r"strftime_now\(.*?\)", "'today'", template)


def stop_tokens_of(name):
    return tuple(next(tokens for family, tokens in STOP_TOKENS.items() if re.match(family, name)))


@pytest.mark.parametrize("name", sweep(NAMES))
def test_every_reply_and_stop_token_is_trained_and_nothing_foreign(name):
    tokenizer = tokenizer_for(without_clock(published(name)))
    stops = stop_tokens_of(name)
    for options in ({}, {"enable_thinking": True, "thinking": True}):
        if options and "thinking" not in published(name):
            continue
        encoder = encoder_for(tokenizer, template_options=options)
        assert set(tokenizer.convert_ids_to_tokens(encoder.end_of_turn_tokens)) <= set(stops)
        for kind, (messages, tools) in CHATS.items():
            text = in_transformers(tokenizer, messages, tools, **options)
            said = words("(?:Own|Foreign)", [messages, tools])
            try:
                sequence = encode(encoder, messages, tools)
            except BadRowError:
                assert kind != "plain"
                assert text is None or words("(?:Own|Foreign)", text) < said, f"{kind} is whole in transformers"
                continue
            decoded = tokenizer.decode(sequence.tokens)
            if text is not None and words("(?:Own|Foreign)", text) == said:
                assert decoded in [text, *(text + stop for stop in stops)], kind

            runs = trained_runs(tokenizer, sequence)
            assert not words("Foreign", runs), kind
            untrained = words("Own", messages) - words("Own", runs)
            if untrained:  # with thinking off, some twins' markers leave the reasoning out
                assert (untrained, options, name.endswith("_training")) == ({"Own03"}, {}, True), kind
                assert "out of the loss" in sequence.remarks[0]
            assert len(runs) == sum(message["role"] == "assistant" for message in messages), kind
            for run in runs:
                # In history gpt-oss has <|end|> where the model wrote <|return|>. Taught that, it would not stop.
                is_gptoss_history = name == "gptoss" and f"{run}<|end|>" in decoded
                is_marked_so = name == "gptoss_training" and run.endswith("<|end|>")
                assert any(stop in run for stop in stops) or is_gptoss_history or is_marked_so, kind

            prompt = in_transformers(tokenizer, messages[:-1], tools, add_generation_prompt=True, **options)
            if prompt and decoded.startswith(prompt) and "endgeneration" not in published(name):
                assert decoded.startswith(prompt + runs[-1]), kind
                assert runs[-1].endswith(stops), kind


def why_twins_differ(name, text, position, ours, prompt_ending):
    """Why the token at `position` is trained by one of the two alone. None if there is no good reason."""
    token, before = text[position], "".join(text[:position])
    if ours:
        if token in stop_tokens_of(name):
            return "the twin teaches no stop token"
        if "".join(text[position:]).lstrip().startswith("</think>") and "</think>" not in prompt_ending:
            return "the twin does not teach the model to close the reasoning that the prompt opens"
        if name.startswith("laguna") and "Own03" in "".join(text) and prompt_ending.endswith("</think>"):
            return "with thinking off, the twin does not teach the reasoning that a row has"
        if name == "diffusion_gemma" and before.rpartition("<tool_response|>")[2] in "<|turn>model":
            return "the twin leaves out a header that no prompt supplies"
        return None
    if before.rstrip().endswith(stop_tokens_of(name)) and token in ("\n", "</s>"):
        return "the twin trains what comes after the model has stopped"
    if name == "gptoss" and token == "<|end|>":
        return "the twin trains a token that does not stop the model"
    after = "".join(text[position:])
    to_first_words = re.split(r"Own\d\d|tide", after)[0]
    header = (before + to_first_words).rpartition("Foreign")[2]
    if token in prompt_ending and "Own" not in header and "Foreign" not in to_first_words:
        return "the twin trains the generation prompt"
    return None


@pytest.mark.parametrize("name", sweep(TWINNED))
def test_masks_agree_with_trls_training_twin(name):
    twin = without_clock(published(f"{name}_training"))
    tokenizer = tokenizer_for(published(name) + twin)
    tokenizer.chat_template = without_clock(published(name))
    encoder = encoder_for(tokenizer)
    compared = 0
    for kind, (messages, tools) in CHATS.items():
        if in_transformers(tokenizer, [ASK], None) in (None, in_transformers(tokenizer, [ASK_AGAIN], None)):
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        theirs = in_transformers(
            tokenizer, messages, tools, chat_template=twin, tokenize=True, return_assistant_tokens_mask=True
        )
        try:
            sequence = encode(encoder, messages, tools)
        except BadRowError:
            continue
        if theirs is None or sequence.tokens.tolist()[: len(theirs["input_ids"])] != theirs["input_ids"]:
            continue  # a twin may also write history otherwise
        compared += 1
        text = [tokenizer.decode([token]) for token in sequence.tokens]
        marked = [*theirs["assistant_masks"], 0]
        prompt = in_transformers(tokenizer, messages[:-1], tools, add_generation_prompt=True)
        for position, ours in enumerate(sequence.trained):
            if ours != marked[position]:
                reason = why_twins_differ(name, text, position, ours, prompt.rpartition("Foreign")[2])
                assert reason, (kind, bool(ours), "".join(text[:position])[-60:], "".join(text[position:])[:60])
    assert compared or name.startswith(OTHER_TEXT)


def fault(rows, template, *tokens, **settings):
    source = (FAULTS / "masks" / template).read_text() if template.endswith(".jinja") else published(template)
    tokenizer = tokenizer_for(source, *tokens)
    dataset = open_dataset(FAULTS / "masks" / f"{rows}.jsonl", tokenizer=tokenizer, **settings)
    return tokenizer, dataset


TIDE = '{"port": "Hull"}'


@pytest.mark.parametrize(
    ("rows", "template", "expected"),
    [
        ("other-reasoning", "other-reasoning.jinja", ["Add.<|unmuse|><|say|>Four.<|close|>", "Agree.<|unmuse|><|say|>Noted.<|close|>"]),
        ("reply-or-call", "gptoss", ["<|channel|>final<|message|>Good day.<|return|>", f" to=functions.tide<|channel|>commentary json<|message|>{TIDE}<|call|>"]),
        ("one-exchange", "cohere2", ["Good day.<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"]),
        ("two-exchanges", "glm4moe", ["\n<think></think>\nGood day.<|user|>", "\n<think></think>\nFarewell.<|user|>"]),
        ("empty-think", "qwen3_thinking_2507", ["\n</think>\n\nGood day.<|im_end|>"]),
        ("strict-turns", "strict-turns.jinja", [f'[{{"id": "callnum01", "type": "function", "function": {{"name": "tide", "arguments": {TIDE}}}}}]<|im_end|>', "At noon.<|im_end|>", "Any time.<|im_end|>"]),
        ("arguments-as-text", "deepseekv3", [f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>tide\n```json\n{TIDE}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜><｜end▁of▁sentence｜>", "At noon.<｜end▁of▁sentence｜>"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_rows_that_were_once_labelled_wrongly(rows, template, expected):
    tokenizer, dataset = fault(rows, template)
    assert [run for sequence in sequences_of(dataset) for run in trained_runs(tokenizer, sequence)] == expected


@pytest.mark.parametrize("rows", ["boxes", "formatted"])
def test_special_tokens_are_kept_on_request(rows):
    row = json.loads((FAULTS / "masks" / f"{rows}.jsonl").read_text())
    tokenizer, kept = fault(rows, "qwen2_5", "<|box_start|>", "<|box_end|>", special_tokens="keep")
    _, spelt = fault(rows, "qwen2_5", "<|box_start|>", "<|box_end|>")
    text = tokenizer.apply_chat_template(row["messages"], tokenize=False) if "messages" in row else row["text"] + "</s>"
    assert sequences_of(kept)[0].tokens.tolist() == tokenizer.encode(text)
    assert len(sequences_of(spelt)[0]) > len(sequences_of(kept)[0])
    assert "kept as tokens" in kept.notices()[0]
    assert "data.special_tokens=keep" in spelt.notices()[0]


def test_a_kept_stop_token_inside_a_reply_is_refused():
    encoder = encoder_for(tokenizer_for(published("qwen2_5")), special_tokens="keep")
    with pytest.raises(BadRowError, match="at which the model would stop"):
        encode(encoder, [ASK, says("assistant", "a<|im_end|>b")])


@pytest.mark.parametrize(
    ("name", "prompt", "reply"),
    [
        ("alpaca", "<s>S\n\n### Instruction:\nQ\n\n### Response:\n", "A</s>"),
        ("chatml", "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n", "A<|im_end|>"),
        ("gemma", "<s><start_of_turn>user\nS\n\nQ<end_of_turn>\n<start_of_turn>model\n", "A<end_of_turn>"),
        ("llama3", "<s><|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|><|start_header_id|>user<|end_header_id|>\n\nQ<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n", "A<|eot_id|>"),
        ("mistral", "<s>[INST] S\n\nQ [/INST]", " A</s>"),
        ("phi3", "<|system|>\nS<|end|>\n<|user|>\nQ<|end|>\n<|assistant|>\n", "A<|end|>"),
        ("vicuna", "<s>S USER: Q ASSISTANT:", " A</s>"),
        ("zephyr", "<|system|>\nS</s>\n<|user|>\nQ</s>\n<|assistant|>\n", "A</s>"),
    ],
    ids=lambda value: value if value.isalnum() else "",
)  # fmt: skip
def test_common_templates_by_name(name, prompt, reply):
    tokenizer = tokenizer_for(prompt + reply)
    chat = [says("system", "S"), says("user", "Q"), says("assistant", "A")]
    sequence = encode(encoder_for(tokenizer, chat_template=name), chat)
    assert tokenizer.decode(sequence.tokens).rstrip() == prompt + reply
    assert trained_runs(tokenizer, sequence) == [reply]


@pytest.mark.parametrize(("name", "message"), [("chatml", "model.add_tokens"), ("chatlm", "Did you mean chatml")])
def test_a_name_that_cannot_be_used(name, message):
    with pytest.raises(ConfigError, match=message):
        encoder_for(tokenizer_for(""), chat_template=name)


def test_a_template_prints_the_date_that_it_is_given():
    tokenizer = tokenizer_for(published("llama3_2"))
    encoders = [encoder_for(tokenizer, template_date=day) for day in ("2021-03-04", "2021-03-05")]
    expected = tokenizer.apply_chat_template([ASK, REPLY], date_string="04 Mar 2021", return_dict=False)
    assert encode(encoders[0], [ASK, REPLY]).tokens.tolist() == expected
    assert encoders[0].identity != encoders[1].identity


@pytest.mark.parametrize("name", sweep(NAMES))
def test_what_a_model_is_taught_scores_one_and_nothing_else_does(name):
    encoder = encoder_for(tokenizer_for(published(name)), max_length=10_000)
    asking = encoder.for_use(RowUse("prompts"))
    metrics = load_metrics(["tool_call", "exact"])

    def scores(expected, taught):
        sequence = encode(encoder, [ASK, taught], TOOLS)
        written = takewhile(
            lambda token: token not in encoder.stop_tokens(None), sequence.tokens[sequence.trained].tolist()
        )
        record, _ = asking.use.read({"messages": [ASK, expected], "tools": TOOLS}, ColumnsConfig(), None, False)
        row = Sample(asking(record), "row", details_of(record))
        (scored,) = score_group(_group(row, [Reply(list(written), is_cut_off=True)], asking, 0), metrics)
        return scored["tool_call"].total, scored["exact"].total

    try:
        assert scores(REPLY, REPLY) == (1, 1)
        assert scores(calls(1), calls(1))[0] == 1
        assert scores(calls(1), calls(2))[0] == scores(calls(1), REPLY)[0] == scores(REPLY, calls(1))[0] == 0
    except (BadRowError, ConfigError):
        pytest.skip("this template takes no tools")
