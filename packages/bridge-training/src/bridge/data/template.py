"""Finds the assistant's words in a rendered chat, for any template.

The chat is rendered again with one reply replaced by a marker. What differs between the two
texts is that reply, wherever the template put it and however it rewrote it. No search for role
headers is involved, so nothing a message says can move a label. The cost is one more rendering per
assistant turn.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from bridge.data.attachments import ANY_MARK, MARKS, Kind, as_parts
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

_THINK_TAG = re.compile("(</?think>)")


def _with_message(chat: Chat, turn: int, message: Message) -> Chat:
    return replace(chat, messages=[*chat.messages[:turn], message, *chat.messages[turn + 1 :]])


def _parts_of(message: Message) -> Iterator[tuple[str, str, Message]]:
    """Each part of a message that a template might drop: its kind, its words, and the message with that part marked."""
    if not isinstance(content := message["content"], str):
        yield "text", "", message | {"content": MARKER}
        return
    pieces = _THINK_TAG.split(content)
    for place in range(0, len(pieces), 2):
        if words := pieces[place].strip():
            what = "reasoning" if pieces[place + 1 : place + 2] == ["</think>"] else "text"
            yield what, words, message | {"content": "".join([*pieces[:place], MARKER, *pieces[place + 1 :]])}
    if words := message.get("reasoning_content", "").strip():
        yield "reasoning", words, message | {"reasoning_content": MARKER}
    for place, call in enumerate(calls := message.get("tool_calls", [])):
        marked = call | {"function": call["function"] | {"name": MARKER}}
        yield "tool call", "", message | {"tool_calls": [*calls[:place], marked, *calls[place + 1 :]]}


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
        self.reply_header = prompt[_shared_prefix(prompt, closed) :].partition("<think>")[0]
        # Some templates end the last turn with another token than earlier ones.
        last = self._leading_token(self.render(Chat([user, reply], [])).rpartition(MARKER)[2])
        exchange = self.render(Chat([user, reply, user], []))
        earlier = self._leading_token(exchange.rpartition(MARKER)[2])
        self.end_of_turn = {token for token in (last, earlier) if token} if last else set()
        self.turn_tokens = {token for token in self._added_token.findall(exchange) if not _THINK_TAG.match(token)}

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

    def check_nothing_is_dropped(self, chat: Chat, text: str) -> bool:
        """Returns whether earlier turns lost their reasoning, which some templates leave out by design."""
        if chat.tools and "tools" not in self._source:
            raise BadRowError("has tools, which the chat template leaves out. Set data.chat_template")
        last_user = max((n for n, message in enumerate(chat.messages) if message["role"] == "user"), default=0)
        lost_reasoning = False
        for turn, message in enumerate(chat.messages):
            for what, words, marked in _parts_of(message):
                # A part that is not there word for word may only have been quoted or reformatted.
                if (words and words in text) or MARKER in self.render(_with_message(chat, turn, marked)):
                    continue
                if what != "reasoning" or turn > last_user:
                    raise BadRowError(
                        f"the chat template leaves out the {what} of message {turn + 1} ({message['role']}). "
                        "Set data.chat_template"
                    )
                lost_reasoning = True
        return lost_reasoning

    def reply_spans(self, chat: Chat, text: str, turn: int) -> list[Span]:
        """The characters of `text` that the model writes in one assistant message."""
        stand_in, so_far = {"role": "assistant", "content": MARKER}, replace(chat, messages=chat.messages[: turn + 1])
        try:
            before, after = self._around(chat, turn, stand_in)
        except BadRowError:
            if "tool_calls" not in chat.messages[turn] or turn + 1 == len(chat.messages):
                raise
            # This template refuses a result without its call, so the call is located in the chat that it ends.
            if not text.startswith(opening := self.render(so_far)):
                raise
            return self.reply_spans(so_far, opening, turn)
        start = _shared_prefix(text, before)
        if start < len(before) and self.reply_header and (header := before.rfind(self.reply_header)) >= 0:
            # Reasoning takes the place of scaffolding, such as an empty <think> block.
            start = min(start, header + len(self.reply_header))
        end = self._end(text, start, after)

        message, following = chat.messages[turn], chat.messages[turn + 1 : turn + 2]
        if not (following and following[0]["role"] == "tool"):
            return [(start, end)]
        result_start = _shared_prefix(text, self._around(chat, turn + 1, following[0] | {"content": MARKER})[0])
        if result_start >= end:
            return [(start, end)]
        # The template nests results in this turn: keep the call, and any words that follow the results.
        call_end = _shared_prefix(text, self.render(so_far))
        spans = [(start, self._token_start(text, min(call_end, result_start)))]
        if message["content"].strip():
            before, after = self._around(chat, turn, message | {"content": MARKER})
            if (words := _shared_prefix(text, before)) > result_start:
                spans.append((words, self._end(text, words, after)))
        return spans

    def _around(self, chat: Chat, turn: int, stand_in: Message) -> tuple[str, str]:
        """The rendered text before and after the stand-in's content."""
        parts = self.render(_with_message(chat, turn, stand_in)).split(MARKER)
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


class PartsTemplate(ChatTemplate):
    """For a model with media. A template that knows typed parts gets them, and its placeholders become marks again."""

    _GUARD = "\U0010fff9"  # goes into words that spell a placeholder

    def __init__(
        self, source: str, variables: dict[str, Any], added_tokens: Iterable[str], placeholders: Mapping[Kind, str]
    ) -> None:
        self._source, self._variables, self._placeholders = source, variables, placeholders
        self._takes_text = self._writes(MARKER, MARKER)
        self._takes_parts = any(self._writes(as_parts(MARKS[kind] + "x"), text) for kind, text in placeholders.items())
        super().__init__(source, variables, added_tokens)

    def _writes(self, content: Any, expected: str) -> bool:
        try:
            return expected in super().render(Chat([{"role": "user", "content": content}]))
        except BadRowError:
            return False

    def _for_template(self, message: Message) -> Message:
        if not isinstance(content := message["content"], str):
            return message
        for text in self._placeholders.values():
            content = content.replace(text, text[0] + self._GUARD + text[1:])
        is_typed = not self._takes_text or ANY_MARK.search(content)
        return message | {"content": as_parts(content) if is_typed else content}

    def render(self, chat: Chat, add_generation_prompt: bool = False) -> str:
        if not self._takes_parts:
            return super().render(chat, add_generation_prompt)
        text = super().render(Chat(list(map(self._for_template, chat.messages)), chat.tools), add_generation_prompt)
        for kind, placeholder in self._placeholders.items():
            text = text.replace(placeholder, MARKS[kind])
            text = text.replace(placeholder[0] + self._GUARD + placeholder[1:], placeholder)
        return text
