"""Renders chats as transformers does, giving each template the spelling of a message that it reads."""

import datetime
import inspect
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from string import ascii_letters
from typing import Any

from jinja2 import Template, TemplateSyntaxError
from transformers.utils.chat_template_utils import _compile_jinja_template, render_jinja_template

from bridge.data.attachments import ANY_MARK, MARKS, Kind, as_parts
from bridge.data.literal import any_of
from bridge.data.messages import Message
from bridge.data.records import Chat
from bridge.data.rows import BadRowError
from bridge.errors import ConfigError

MARKER = "\U0010fffd"
"""A character that no row may hold, so it shows where a template put something."""
BLOCK_START = f"{MARKER}[{MARKER}"
BLOCK_END = f"{MARKER}]{MARKER}"
"""What `render(show_blocks=True)` writes around each of the template's `generation` blocks."""

_ARGUMENTS = frozenset({"messages", *inspect.signature(render_jinja_template).parameters})
_CLOCK = "strftime_now"
_BLOCK_START_TAG = re.compile(r"\{%([-+]?)\s*generation\s*([-+]?)%\}")
_BLOCK_END_TAG = re.compile(r"\{%([-+]?)\s*endgeneration\s*([-+]?)%\}")

_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "x",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "x"}}},
    },
}


def probe_call(number: int, value: str) -> dict[str, Any]:
    """A made-up tool call, for finding out how a template writes one."""
    function = {"name": "probe", "arguments": {"key": value}}
    return {"id": f"call{number:05}", "type": "function", "function": function}  # Mistral wants nine characters


def prints_date(source: str) -> bool:
    """Whether a template reads the clock."""
    return _CLOCK in source


def _with_fixed_date(source: str, date: datetime.date) -> str:
    """Shadows the clock with a macro, since transformers passes no function to a template."""
    codes = [f"%{flag}{letter}" for letter in ascii_letters for flag in ("", "-")]
    filters = "".join(f" | replace({code!r}, {date.strftime(code)!r})" for code in codes)
    return "{% macro " + _CLOCK + "(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source


def _showing_blocks(source: str) -> str:
    """An empty `if` takes over the whitespace control of the side that the new text touches."""
    source = _BLOCK_START_TAG.sub(r"{%\1 generation %}" + BLOCK_START + r"{% if true %}{% endif \2%}", source)
    return _BLOCK_END_TAG.sub(r"{%\1 if true %}{% endif %}" + BLOCK_END + r"{% endgeneration \2%}", source)


@dataclass(frozen=True)
class _CallSpelling:
    """Templates disagree on how a message with tool calls should look."""

    arguments_as_text: bool
    null_content: bool

    def apply(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        spelt = dict(message)
        if self.null_content and not message["content"]:
            spelt["content"] = None
        if self.arguments_as_text:
            spelt["tool_calls"] = [_with_arguments_as_text(call) for call in message["tool_calls"]]
        return spelt


_CALL_SPELLINGS = [_CallSpelling(as_text, null) for null in (False, True) for as_text in (False, True)]


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}


@lru_cache
def _globals_of(template: Template) -> dict[str, Any]:
    """Jinja keeps them in a chain of mappings, which is slow to copy."""
    return dict(template.globals)


def is_plain(chat: Chat) -> bool:
    """Whether it has no tools, and each message has only a role and a text."""
    if chat.tools is not None or not chat.messages:
        return False
    for message in chat.messages:
        if type(message) is not dict or len(message) != 2:
            return False
        if type(message.get("role")) is not str or type(message.get("content")) is not str:
            return False
    return True


class ChatTemplate:
    """A Jinja chat template, which has been probed for the form of messages that it reads.

    `date` is what the template takes for today.
    """

    def __init__(
        self, source: str, variables: dict[str, Any], added_tokens: Iterable[str], date: datetime.date | None = None
    ) -> None:
        self.variables = variables
        self.added_token = any_of(token for token in added_tokens if token.strip())
        self.has_blocks = _BLOCK_START_TAG.search(source) is not None
        self._source = _with_fixed_date(source, date) if date and prints_date(source) else source
        self._source_showing_blocks = _showing_blocks(self._source)
        self._call_spelling = _CALL_SPELLINGS[0]
        self._takes_text = True
        self._takes_plain_chats = False
        self._learn_spellings()
        has_plain_variables = all(type(value) in (str, bool, int, float) for value in variables.values())
        self._takes_plain_chats = self._takes_text and has_plain_variables and _ARGUMENTS.isdisjoint(variables)

    def _writes(self, content: Any, expected: str) -> bool:
        text = self.try_render(self.accepted_probe([{"role": "user", "content": content}]))
        return text is not None and expected in text

    def _learn_spellings(self) -> None:
        self._takes_text = self._writes(MARKER, MARKER) or not self._writes(as_parts(MARKER), MARKER)
        call = probe_call(1, "probevalue")
        exchange: list[Message] = [
            {"role": "user", "content": "x"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        for spelling in _CALL_SPELLINGS:
            self._call_spelling = spelling
            text = self.try_render(self.accepted_probe(exchange)) or ""
            writes_python = repr(call["function"]["arguments"]) in text
            if "probevalue" in text and not writes_python:
                return
        self._call_spelling = _CALL_SPELLINGS[0]

    def accepted_probe(self, messages: list[Message]) -> Chat:
        """A made-up chat, with a system message or tools if the template insists on them."""
        system = {"role": "system", "content": "x"}
        chats = [
            Chat(list(messages)),
            Chat([system, *messages]),
            Chat(list(messages), [_PROBE_TOOL]),
            Chat([system, *messages], [_PROBE_TOOL]),
        ]
        return next((chat for chat in chats if self.try_render(chat) is not None), chats[0])

    def _spelt(self, message: Message) -> Message:
        """The message in the form that this template reads."""
        message = self._call_spelling.apply(message)
        if "reasoning_content" in message:
            message = message | dict.fromkeys(("thinking", "reasoning"), message["reasoning_content"])
        if not self._takes_text and isinstance(message["content"], str):
            message = message | {"content": as_parts(message["content"])}
        return message

    def _render_plain(self, chat: Chat, add_generation_prompt: bool) -> str:
        """transformers first copies a chat into plain values, which takes as long as the template does."""
        template = _compile_jinja_template(self._source)
        variables = {
            **_globals_of(template),
            **self.variables,
            "messages": chat.messages,
            "tools": None,
            "documents": None,
            "add_generation_prompt": add_generation_prompt,
        }
        return "".join(template.root_render_func(template.new_context(variables, shared=True)))

    def render(self, chat: Chat, add_generation_prompt: bool = False, show_blocks: bool = False) -> str:
        """The chat's text. Raises `BadRowError` if the template refuses the chat."""
        try:
            if self._takes_plain_chats and not show_blocks and is_plain(chat):
                return self._render_plain(chat, add_generation_prompt)
            messages = [self._spelt(message) for message in chat.messages]
            rendered = render_jinja_template(
                [messages],
                tools=chat.tools,  # type: ignore[arg-type]
                chat_template=self._source_showing_blocks if show_blocks else self._source,
                add_generation_prompt=add_generation_prompt,
                **self.variables,
            )
        except TemplateSyntaxError as error:
            raise ConfigError(f"The chat template is not valid Jinja: {error.message}") from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRowError(f"the chat template refuses it: {error}") from None
        return str(rendered[0][0])

    def try_render(self, chat: Chat, add_generation_prompt: bool = False, show_blocks: bool = False) -> str | None:
        """`render`, or None if the template refuses. For chats of Bridge's making, where that is not a row's fault."""
        try:
            return self.render(chat, add_generation_prompt, show_blocks)
        except BadRowError:
            return None


class PartsTemplate(ChatTemplate):
    """The template of a model with media.

    If it knows typed parts, it gets media as those, and the placeholders that it writes become Bridge's marks again.
    """

    _GUARD = "\U0010fff9"  # goes into words that spell a placeholder

    def __init__(
        self,
        source: str,
        variables: dict[str, Any],
        added_tokens: Iterable[str],
        date: datetime.date | None = None,
        *,
        placeholders: Mapping[Kind, str],
    ) -> None:
        self._placeholders = placeholders
        self._takes_parts = False
        super().__init__(source, variables, added_tokens, date)

    def _learn_spellings(self) -> None:
        self._takes_parts = any(
            self._writes(as_parts(MARKS[kind] + "x"), placeholder) for kind, placeholder in self._placeholders.items()
        )
        super()._learn_spellings()

    def _guarded(self, placeholder: str) -> str:
        return placeholder[0] + self._GUARD + placeholder[1:]

    def _for_template(self, message: Message) -> Message:
        content = message["content"]
        if not isinstance(content, str):
            return message
        for placeholder in self._placeholders.values():
            content = content.replace(placeholder, self._guarded(placeholder))
        return message | {"content": as_parts(content) if ANY_MARK.search(content) else content}

    def render(self, chat: Chat, add_generation_prompt: bool = False, show_blocks: bool = False) -> str:
        if not self._takes_parts:
            return super().render(chat, add_generation_prompt, show_blocks)
        typed = Chat([self._for_template(message) for message in chat.messages], chat.tools)
        text = super().render(typed, add_generation_prompt, show_blocks)
        for kind, placeholder in self._placeholders.items():
            text = text.replace(placeholder, MARKS[kind])
            text = text.replace(self._guarded(placeholder), placeholder)
        return text
