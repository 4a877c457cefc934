"""The rule on generated templates, whose right answer is known from how they are put together, and on hostile ones."""

import json
import random
from dataclasses import dataclass

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from bridge.data import tokenising
from bridge.data.rows import BadRowError
from bridge.errors import ConfigError
from bridge.models.language.tiny import CHATML
from harness.templates import encode, encoder_for, tokenizer_for, trained_runs

WORDS = ["yes", "yes", "assistant", "user:", "naïve 🙂", "<b>", "{{ 1 }}", "a\n\nb", "<|stop|>", "<|assistant|>", "7"]


@dataclass
class Style:
    header: str
    """With ROLE in it."""
    closing: str
    """Through the stop token. Without one, the next role's token stops the model."""
    separator: str
    muse: tuple[str, str]
    prompts_to_muse: bool
    forgets_reasoning: bool
    trims: bool
    decorates_last_question: bool
    is_strict: bool

    @classmethod
    def draw(cls, generator):
        def flip():
            return generator.random() < 0.5

        closing = generator.choice(["<|stop|>", "<|over|><|stop|>", " </s>", ""])
        headers = ["<|ROLE|>", "<|ROLE|>\n"] + (["<|open|>ROLE\n", "### ROLE: "] if closing else [])
        muse = generator.choice([("<think>", "</think>\n"), ("<|muse|>", "<|over|>"), ("(hm) ", " (so) ")])
        separator = generator.choice(["", "\n"]) if closing else ""
        return cls(generator.choice(headers), closing, separator, muse, flip(), flip(), flip(), flip(), flip())

    @property
    def template(self):
        header = " ~ ".join(map(repr, self.header.split("ROLE"))).replace(" ~ ", " ~ m.role ~ ")
        prompt = self.header.replace("ROLE", "assistant") + (self.muse[0] if self.prompts_to_muse else "")
        return "".join([
            "{% set ns = namespace(last=0) %}{% for m in messages %}",
            "{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}{% endfor %}",
            "{% if messages[0].role != 'system' %}{{ raise_exception('no system') }}{% endif %}" * self.is_strict,
            "{% for m in messages %}{{ " + header + " }}",
            "{% if m.role == 'assistant' %}",
            "{% set thought = m.reasoning_content or '' %}",
            "{% set thought = thought if loop.index0 > ns.last else '' %}" * self.forgets_reasoning,
            f"{{% if thought or {self.prompts_to_muse} %}}{{{{ {self.muse[0]!r} ~ thought ~ {self.muse[1]!r} }}}}",
            "{% endif %}{% endif %}",
            "{{ m.content | trim }}" if self.trims else "{{ m.content }}",
            "{% if loop.index0 == ns.last %} /think{% endif %}" * self.decorates_last_question,
            "{% for c in m.tool_calls or [] %}<|call|>{{ c.function | tojson }}{% endfor %}",
            f"{{{{ {self.closing + self.separator!r} }}}}{{% endfor %}}",
            f"{{% if add_generation_prompt %}}{{{{ {prompt!r} }}}}{{% endif %}}",
        ])  # fmt: skip

    def written(self, message, is_history):
        """What the model generates for this message."""
        thought = "" if is_history and self.forgets_reasoning else message.get("reasoning_content", "")
        text = ""
        if self.prompts_to_muse:
            text = thought + self.muse[1]
        elif thought:
            text = self.muse[0] + thought + self.muse[1]
        text += message["content"].strip() if self.trims else message["content"]
        calls = message.get("tool_calls", [])
        text += "".join("<|call|>" + json.dumps(call["function"]) for call in calls)
        return text + (self.closing or ("<|tool|>" if calls else "<|user|>"))


def draw_chat(generator):
    def words():
        return generator.choice(["", " "]) + " ".join(generator.choices(WORDS, k=2)) + generator.choice(["", "\n"])

    def reply(content):
        extras = generator.choice([{}, {}, {"reasoning_content": words()}, {"weight": 0}])
        return {"role": "assistant", "content": content, **extras}

    messages = [{"role": "system", "content": words()}]
    for _ in range(generator.randint(1, 3)):
        messages.append({"role": "user", "content": words()})
        if count := generator.choice([0, 0, 1, 2]):
            calls = [{"function": {"name": "f", "arguments": {"n": n}}} for n in range(count)]
            messages.append(reply(generator.choice(["", words()])) | {"tool_calls": calls})
            messages += [{"role": "tool", "content": words()} for _ in calls]
        messages.append(reply(words()))
    messages[-1].pop("weight", None)
    return messages


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 1000), marks=pytest.mark.slow)], ids=str)
def test_what_the_model_generates_is_what_is_trained(seeds):
    for seed in seeds:
        generator = random.Random(seed)
        style = Style.draw(generator)
        tokenizer = tokenizer_for(style.template, "<|stop|>")
        encoder = encoder_for(tokenizer)
        for _ in range(4):
            messages = draw_chat(generator)
            last_question = max(n for n, message in enumerate(messages) if message["role"] == "user")
            expected = [
                style.written(message, is_history=n < last_question)
                for n, message in enumerate(messages)
                if message["role"] == "assistant" and "weight" not in message
            ]
            assert trained_runs(tokenizer, encode(encoder, messages)) == expected, (seed, style, messages)


def runs(template, *texts, **settings):
    tokenizer = tokenizer_for(template)
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return trained_runs(tokenizer, encode(encoder_for(tokenizer, **settings), messages))


def chatml_with(reply):
    return CHATML.replace(
        "{{ message.content }}",
        "{% if message.role == 'assistant' %}" + reply + "{% else %}{{ message.content }}{% endif %}",
    )


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ("You said {{ loop.previtem.content }}. {{ message.content }}", r"puts message 1 \(user\) inside a reply"),
        ("{% generation %}{{ message.content }}{{ messages[0].content }}{% endgeneration %}", "inside a reply"),
        ("{% generation %}Well. {% endgeneration %}{{ message.content }}", "leaves nothing of the reply in message 2"),
        ("{{ message.content.split('.')[0] }}", "leaves out part of the text of message 2"),
    ],
    ids=["echo", "echo-in-markers", "reply-outside-markers", "cut"],
)
def test_a_template_that_would_teach_wrongly_is_an_error(reply, message):
    with pytest.raises(BadRowError, match=message):
        runs(chatml_with(reply), "Why?", "Because. So.")


def test_generation_markers_decide_and_the_stop_token_is_added():
    template = chatml_with("Reply:\n  {%- generation -%}\n {{ message.content }} {%- endgeneration %}\n(sent)")
    assert runs(template, "a", "b", "c", "d") == ["b", "<|im_end|>", "d", "<|im_end|>"]
    assert runs(template, "a", "b", "c", "d", loss_on="last") == ["d", "<|im_end|>"]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("{{ message.content | tojson(ensure_ascii=true) }}", '"caf\\u00e9"'),
        ("{{ message.content | length }}:{{ message.content }}", "4:café"),
        ("{{ message.content if message.content.isalpha() else raise_exception('letters') }}", "café"),
    ],
    ids=["escapes", "counts", "checks"],
)
def test_a_template_that_notices_the_tags(reply, expected):
    assert runs(chatml_with(reply), "café", "café", "café", "café") == [f"{expected}<|im_end|>"] * 2


def test_a_template_that_is_not_jinja():
    with pytest.raises(ConfigError, match="not valid Jinja"):
        runs("{% for %}", "a", "b")


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_long_text_in_windows_gives_the_tokens_of_one_pass(kind, monkeypatch):
    generator = random.Random(0)
    text = "".join(generator.choices([*WORDS, " ", " ", "  ", "\n", "1234567", "日本語"], k=6000))
    tokenizer = Tokenizer(models.BPE())
    if kind == "byte-level":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.train_from_iterator(text.splitlines(), trainers.BpeTrainer(vocab_size=150, show_progress=False))
    spans = [(start, start + 700) for start in range(0, len(text) - 700, 997)]
    _, slices = tokenising.tokenise(tokenizer, text, spans)
    monkeypatch.setattr(tokenising, "WINDOW_CHARS", 1000)
    monkeypatch.setattr(tokenising, "OVERLAP_CHARS", 200)
    ids, windowed_slices = tokenising.tokenise(tokenizer, text, spans)
    assert ids.tolist() == tokenizer.encode(text).ids
    assert windowed_slices == slices
