"""Reads a row for the use that a run has for it: a reply to imitate, a pair, a reply with a verdict, or a prompt."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from bridge.data.attachments import MEMBERS
from bridge.data.cells import as_flag, as_text, is_missing, plain_values, with_plain_names
from bridge.data.columns import Leftovers
from bridge.data.config import ColumnsConfig
from bridge.data.details import Details
from bridge.data.messages import Message
from bridge.data.records import (
    CHAT_COLUMNS,
    KNOWN_COLUMNS,
    PAIR_COLUMNS,
    Chat,
    Document,
    Preference,
    Record,
    as_context,
    recognise,
)
from bridge.data.rows import BadRowError, plain_name
from bridge.data.token_rows import TokenRecord, single_sequence
from bridge.errors import some_of

type RowKind = Literal["replies", "pairs", "labelled", "prompts"]

PROMPT_COLUMNS = ("prompt", "question", "problem", "instruction", "query", "input")
ANSWER_COLUMNS = ("answer", "solution", "ground_truth", "expected", "completion", "response", "output", "chosen")
LABEL_COLUMNS = ("label", "kto_tag")
_STAND_IN_COLUMN = "__reply__"


@dataclass
class DetailedChat(Chat):
    """A chat that also keeps what rewards and metrics need to know of its row."""

    details: Details = field(kw_only=True)


def details_of(record: Record) -> Details | None:
    """The `Details` of a record, if it was read with any."""
    chat = record.prompt if isinstance(record, Preference) else record
    return chat.details if isinstance(chat, DetailedChat) else None


def _first(cells: dict[str, Any], *names: str | None) -> str | None:
    """The first of `names` that is a column of the row."""
    return next((plain_name(name) for name in names if name and plain_name(name) in cells), None)


def _other_columns(row: Any, named: ColumnsConfig) -> dict[str, Any]:
    """The row's columns but for its prompt, under their own names. Media that are held as bytes are left out."""
    if not isinstance(row, dict):
        return {}
    prompt_column = _first(with_plain_names(row), named.messages, named.prompt, *CHAT_COLUMNS, "prompt")
    columns = {}
    for name, value in row.items():
        if name != MEMBERS and plain_name(name) != prompt_column:
            with suppress(BadRowError):
                columns[name] = None if is_missing(value) else plain_values(value)
    return columns


def _has_text_prompt(row: Any, named: ColumnsConfig) -> bool:
    cells = with_plain_names(row) if isinstance(row, dict) else {}
    if named.messages or (not named.prompt and _first(cells, *CHAT_COLUMNS)):
        return False
    name = _first(cells, named.prompt, *PROMPT_COLUMNS)
    return name is not None and not isinstance(cells[name], list | dict)


def _before_last_reply(messages: list[Message]) -> tuple[list[Message], Message | None]:
    replies = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    if not replies:
        return messages, None
    last = replies[-1]
    return messages[:last], messages[last]


def _detailed(record: Record, row: Any, named: ColumnsConfig, labels: list[bool]) -> Record:
    if isinstance(record, Document | TokenRecord):
        raise BadRowError("is no chat, so it has no prompt for the model to answer")
    reply: Message | None
    if isinstance(record, Preference):
        chat = record.prompt
        prompt = chat.messages
        reply = record.chosen[0]
    else:
        chat = record
        prompt, reply = _before_last_reply(chat.messages)
    details = Details(prompt, chat.tools, reply, _other_columns(row, named), _has_text_prompt(row, named), labels)
    detailed = DetailedChat(chat.messages, chat.tools, chat.media, details=details)
    return replace(record, prompt=detailed) if isinstance(record, Preference) else detailed


def _answer(cells: dict[str, Any], named: ColumnsConfig) -> Message | None:
    """The row's answer column as a reply. Any other value, such as a list of numbers, is left to the user's scores."""
    name = _first(cells, named.response) if named.response else _first(cells, *ANSWER_COLUMNS)
    if name is None and named.response:
        raise BadRowError(f"has no value in the column {named.response!r}, which data.columns.response names")
    if name is None:
        return None
    with suppress(BadRowError):
        if not isinstance(cells[name], list | dict):
            return {"role": "assistant", "content": as_text(cells[name], name)}
        record, _ = recognise({"messages": cells[name]}, ColumnsConfig())
        assert isinstance(record, Chat)
        _, reply = _before_last_reply(record.messages)
        return reply
    return None


def _without_columns(row: Any, names: Collection[str]) -> Any:
    """A copy of the same type, which tells whether its cells came from a flat file."""
    return type(row)({name: value for name, value in row.items() if plain_name(name) not in names})


def _read_prompt(row: Any, named: ColumnsConfig, folder: Path | None) -> tuple[Record, Leftovers]:
    """Reads a row as a prompt. Its closing reply, or a column such as `answer`, is kept from the model."""
    cells = with_plain_names(row) if isinstance(row, dict) else {}
    as_in_fine_tuning = [prompt for prompt, reply in PAIR_COLUMNS if prompt in cells and reply in cells]
    prompt_column = named.prompt or _first(cells, *as_in_fine_tuning, *PROMPT_COLUMNS)
    is_chat = named.messages or (not named.prompt and _first(cells, *CHAT_COLUMNS))
    has_stand_in = bool(prompt_column) and not is_chat
    if has_stand_in:  # the row is then read as any other with a prompt and a reply
        readable = type(row)(row | {_STAND_IN_COLUMN: "?"})
        shape = named.model_copy(update={"prompt": prompt_column, "response": _STAND_IN_COLUMN})
    elif is_chat or not cells or "text" in cells:
        readable = row
        shape = named
    else:
        raise BadRowError(f"has no prompt; its filled columns are {some_of(map(repr, cells))}. Set data.columns.prompt")
    if isinstance(readable, dict):  # a verdict on the row's reply is one more column for the rewards
        readable = _without_columns(readable, LABEL_COLUMNS)

    record, leftovers = recognise(readable, shape, folder)
    if not isinstance(record, Chat) or isinstance(record, TokenRecord):
        raise BadRowError("is no chat, so it has no prompt for the model to answer")
    prompt = record.messages[:-1] if has_stand_in else record.messages
    reply = _answer(cells, named)
    if prompt and prompt[-1]["role"] == "assistant":
        reply = reply or prompt[-1]
        prompt = prompt[:-1]
    if not prompt or prompt[-1]["role"] == "assistant":
        raise BadRowError("has no message for the model to answer")
    answer_column = _first(cells, named.response, *ANSWER_COLUMNS)
    label_covers_answer = answer_column in (None, "completion", "response", "output")
    is_unwanted = label_covers_answer and any(as_flag(cells.get(name)) is False for name in LABEL_COLUMNS)
    labels = [False] if reply and is_unwanted else []
    details = Details(prompt, record.tools, reply, _other_columns(row, named), _has_text_prompt(row, named), labels)
    unseen = [name for name in leftovers.columns if name not in (answer_column, "rejected")]
    notes = [f"the model does not see the column {name!r}; only your own scores can use it" for name in unseen]
    chat = DetailedChat(prompt, record.tools, record.media, details=details)
    return chat, Leftovers([], leftovers.keys, leftovers.notes + notes)


def _read_labelled(row: Any, named: ColumnsConfig, folder: Path | None) -> tuple[Record, Leftovers]:
    """Reads a row as a reply with a verdict. A pair counts as one reply that is wanted and one that is not."""
    cells = with_plain_names(row) if isinstance(row, dict) else {}
    label_column = _first(cells, *LABEL_COLUMNS)
    unlabelled = _without_columns(row, [label_column]) if label_column else row
    record, leftovers = recognise(unlabelled, named, folder)
    if isinstance(record, Preference):
        return _detailed(record, row, named, [True, False]), leftovers
    if label_column is None:
        raise BadRowError("has no column label, which says with true or false whether its reply is wanted")
    label = as_flag(cells[label_column])
    if label is None:
        raise BadRowError(f"has the {label_column} {cells[label_column]!r:.40}; write true or false, or 1 or 0")
    return _detailed(record, row, named, [label]), leftovers


def _chosen_side(pair: Preference) -> Chat:
    return replace(pair.prompt, messages=as_context(pair.prompt.messages) + pair.chosen)


def _holds_only_tokens(row: Any, named: ColumnsConfig) -> bool:
    if not (isinstance(row, dict) and row.get("input_ids") is not None) or named.named():
        return False
    return KNOWN_COLUMNS.isdisjoint(with_plain_names(row))


@dataclass(frozen=True)
class RowUse:
    """What a run does with its rows, which decides how they are read."""

    kind: RowKind = "replies"
    is_scored: bool = False
    """The model will also answer each row's prompt: for `eval.metrics`, or to learn from its own replies."""
    takes_chosen: bool = False
    """A pair is read as its chosen reply, for the loss that `bridge eval` gives."""

    @property
    def keeps_details(self) -> bool:
        return self.is_scored or self.learns_from_details

    @property
    def learns_from_details(self) -> bool:
        return self.kind in ("labelled", "prompts")

    def read(
        self, row: Any, named: ColumnsConfig, media_folder: Path | None, among_instructions: bool
    ) -> tuple[Record, Leftovers]:
        """The record that a row holds for this use, and what it leaves unused. Takes what `recognise` takes."""
        if self.kind == "prompts":
            return _read_prompt(row, named, media_folder)
        if self.kind == "labelled":
            return _read_labelled(row, named, media_folder)
        record: Record
        if _holds_only_tokens(row, named):
            sequence, unused = single_sequence(row)
            record = TokenRecord([], sequence=sequence)
            leftovers = Leftovers(unused)
        else:
            record, leftovers = recognise(row, named, media_folder, among_instructions)
        if self.takes_chosen and isinstance(record, Preference):
            record = _chosen_side(record)
        if self.is_scored:
            record = _detailed(record, row, named, [])
        return record, leftovers
