"""Finds the assistant's words in a rendered chat, for any template.

The chat is rendered again with one reply replaced by a marker. What differs between the two
texts is that reply, wherever the template put it and however it rewrote it. No search for role
headers is involved, so nothing a message says can move a label. The cost is one more rendering per
assistant turn.
"""

from collections.abc import Iterable
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from bridge.data.literal import any_of
from bridge.data.messages import Message
from bridge.data.records import Chat
from bridge.data.rows import BadRowError

type Span = tuple[int, int]

MARKER = "\U0010fffd"
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)
"""For tokenizers that come without a template."""

_TEMPLATE_WORDS = {"tool_calls": ("tool_calls",), "reasoning_content": ("reasoning", "thinking")}


def _shared_prefix(first: str, second: str) -> int:
    if first.startswith(second):
        return len(second)
    return next((n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(first))


class ChatTemplate:
    def __init__(self, source: str, variables: dict[str, Any], added_tokens: Iterable[str]) -> None:
        self._source, self._variables = source, variables
        self._added_token = any_of(token for token in added_tokens if token.strip())
        user, reply = {"role": "user", "content": "x"}, {"role": "assistant", "content": MARKER}
        closed, prompt = self.render(Chat([user], [])), self.render(Chat([user], []), add_generation_prompt=True)
        self._header = prompt[_shared_prefix(prompt, closed) :].partition("<think>")[0]
        # Some templates end the last turn with another token than earlier ones.
        last = self._leading_token(self.render(Chat([user, reply], [])).rpartition(MARKER)[2])
        earlier = self._leading_token(self.render(Chat([user, reply, user], [])).rpartition(MARKER)[2])
        self.end_of_turn = {token for token in (last, earlier) if token} if last else set()

    def render(self, chat: Chat, add_generation_prompt: bool = False) -> str:
        try:
            rendered = render_jinja_template(
                [chat.messages],
                tools=chat.tools,  # type: ignore[arg-type]
                chat_template=self._source,
                add_generation_prompt=add_generation_prompt,
                **self._variables,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRowError(f"the chat template refuses it: {error}") from None
        return str(rendered[0][0])

    def check_nothing_is_dropped(self, chat: Chat, text: str) -> None:
        if chat.tools and "tools" not in self._source:
            raise BadRowError("has tools, which the chat template leaves out. Set data.chat_template")
        for turn, message in enumerate(chat.messages):
            for key, words in _TEMPLATE_WORDS.items():
                if key in message and not any(word in self._source for word in words):
                    raise BadRowError(f"has {key}, which the chat template leaves out. Set data.chat_template")
            content = message["content"]
            is_verbatim = isinstance(content, str) and content.strip() in text
            if message["role"] != "assistant" and not is_verbatim:
                self._around(chat, turn, message | {"content": MARKER})

    def reply_spans(self, chat: Chat, text: str, turn: int) -> list[Span]:
        """The characters of `text` that the model writes in one assistant message."""
        before, after = self._around(chat, turn, {"role": "assistant", "content": MARKER})
        start = _shared_prefix(text, before)
        if start < len(before) and self._header and (header := before.rfind(self._header)) >= 0:
            # Reasoning takes the place of scaffolding, such as an empty <think> block.
            start = min(start, header + len(self._header))
        end = self._end(text, start, after)

        message, following = chat.messages[turn], chat.messages[turn + 1 : turn + 2]
        if not (following and following[0]["role"] == "tool"):
            return [(start, end)]
        result_start = _shared_prefix(text, self._around(chat, turn + 1, following[0] | {"content": MARKER})[0])
        if result_start >= end:
            return [(start, end)]
        # The template nests results in this turn: keep the call, and any words that follow the results.
        call_end = _shared_prefix(text, self.render(Chat(chat.messages[: turn + 1], chat.tools)))
        spans = [(start, self._token_start(text, min(call_end, result_start)))]
        if message["content"].strip():
            before, after = self._around(chat, turn, message | {"content": MARKER})
            if (words := _shared_prefix(text, before)) > result_start:
                spans.append((words, self._end(text, words, after)))
        return spans

    def _around(self, chat: Chat, turn: int, stand_in: Message) -> tuple[str, str]:
        """The rendered text before and after the stand-in's content."""
        messages = [*chat.messages[:turn], stand_in, *chat.messages[turn + 1 :]]
        parts = self.render(Chat(messages, chat.tools)).split(MARKER)
        if len(parts) == 1:
            raise BadRowError(f"the chat template leaves out message {turn + 1} ({stand_in['role']})")
        return parts[0], parts[-1]

    def _end(self, text: str, start: int, after: str) -> int:
        if not text.endswith(after, start):  # a call can end in a token of its own
            return len(text) - _shared_prefix(text[start:][::-1], after[::-1])
        end, token = len(text) - len(after), self._leading_token(after)
        return end + after.index(token) + len(token) if token and token in self.end_of_turn else end

    def _leading_token(self, text: str) -> str | None:
        match = self._added_token.match(text.lstrip())
        return match[0] if match else None

    def _token_start(self, text: str, position: int) -> int:
        """Two different tokens can begin alike; this backs out of one that `position` cuts."""
        cut = (m.start() for m in self._added_token.finditer(text) if m.start() < position < m.end())
        return next(cut, position)
