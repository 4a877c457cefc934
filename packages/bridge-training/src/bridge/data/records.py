"""Recognises a row by its columns: a chat, a preference pair or a document."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bridge.data.attachments import KINDS, MEMBERS, Attachments, Kind, Media
from bridge.data.config import ColumnsConfig
from bridge.data.json_values import unpack_json
from bridge.data.messages import Message, as_text, read_messages, read_tools, with_plain_names
from bridge.data.rows import BadRowError, plain_name
from bridge.errors import some_of

CHAT_COLUMNS = ("messages", "conversations", "conversation")
PAIR_COLUMNS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("input", "output"),
)
SYSTEM_COLUMNS = ("system", "system_prompt")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{.*["'](role|from)["']: ?["'](user|assistant|human|gpt)["']""", re.DOTALL)
MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")
KNOWN_COLUMNS = frozenset({*CHAT_COLUMNS, *(c for pair in PAIR_COLUMNS for c in pair), "chosen", "rejected", "text"})


@dataclass
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    media: list[Media] = field(default_factory=list)
    """One for each of `attachments.MARKS` in the messages, in order."""


@dataclass
class Preference:
    prompt: Chat
    chosen: list[Message]
    rejected: list[Message]


@dataclass
class Document:
    text: str


type Record = Chat | Preference | Document


class _Columns:
    """A row's cells. Those left once the record is built were not used."""

    def __init__(self, row: dict[str, Any], takes_media: bool) -> None:
        self.left, self.takes_media = with_plain_names(row), takes_media
        self.null = [plain_name(name) for name, value in row.items() if value is None]
        self.listing = some_of((repr(name) for name in row if name != MEMBERS), shown=20) or "none"

    def first(self, *names: str) -> str | None:
        return next((name for name in names if name in self.left), None)

    def take(self, name: str) -> Any:
        name = plain_name(name)
        if name in self.null:
            raise BadRowError(f"the column {name!r} is null")
        if name not in self.left:
            raise BadRowError(f"has no column {name!r}; its columns are {self.listing}")
        return self.left.pop(name)

    def text(self, name: str) -> str:
        text = as_text(self.take(name), f"the column {name!r}")
        if not text.strip():
            raise BadRowError(f"the column {name!r} is empty")
        return text

    def optional_text(self, *names: str) -> str:
        name = self.first(*names)
        return as_text(self.take(name), f"the column {name!r}") if name else ""

    def turns(self, name: str, role: str) -> list[Message]:
        """A cell that holds one turn's text, a message or a list of messages."""
        cell = self.left.get(plain_name(name))
        if isinstance(cell, list | dict) or (isinstance(cell, str) and _MESSAGES_AS_TEXT.match(cell)):
            return read_messages(self.take(name), name, self.takes_media)
        return [{"role": role, "content": self.text(name)}]

    def chat(self, messages: list[Message]) -> Chat:
        if not messages:
            raise BadRowError("has no messages")
        if system := self.optional_text(*SYSTEM_COLUMNS):
            opening = {"role": "system", "content": system}
            if messages[0]["role"] != "system":
                messages = [opening, *messages]
            elif messages[0] != opening:
                raise BadRowError("has a system column and a different system message")
        return Chat(messages, read_tools(self.left.pop("tools", None)))


def _from_messages(columns: _Columns, name: str) -> Chat:
    value = unpack_json(columns.take(name))
    if isinstance(value, dict) and "messages" in (inner := with_plain_names(value)):
        value = inner.pop("messages")
        columns.left |= inner
    return columns.chat(read_messages(value, name, columns.takes_media))


def _prompt(columns: _Columns, name: str) -> list[Message]:
    messages = columns.turns(name, "user")
    if name == "instruction" and (extra := columns.optional_text("input", "context")).strip() and messages:
        said = messages[-1]["content"]
        messages[-1]["content"] = [*said, f"\n\n{extra}"] if isinstance(said, list) else f"{said}\n\n{extra}"
    return messages


def _from_pair(columns: _Columns, prompt: str, response: str) -> Chat:
    # Replies inside a prompt are context: only the response is taught.
    context = [m | {"weight": 0} if m["role"] == "assistant" else m for m in _prompt(columns, prompt)]
    return columns.chat(context + columns.turns(response, "assistant"))


def _preference(columns: _Columns, named: ColumnsConfig) -> Preference:
    chosen, rejected = columns.turns("chosen", "assistant"), columns.turns("rejected", "assistant")
    if chosen == rejected:
        raise BadRowError("chosen and rejected are the same")
    shared = next((n for n, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), 0)
    name = named.prompt or columns.first("prompt", "question", "instruction", *CHAT_COLUMNS)
    if shared and chosen[0]["role"] != "assistant":  # both sides spell out the whole conversation
        return Preference(columns.chat(chosen[:shared]), chosen[shared:], rejected[shared:])
    if name is None:
        raise BadRowError(f"has no prompt for its pair; its columns are {columns.listing}. Set data.columns.prompt")
    if any(side[:1] and side[0]["role"] != "assistant" for side in (chosen, rejected)):
        raise BadRowError("chosen and rejected begin with different prompts")
    return Preference(columns.chat(_prompt(columns, name)), chosen, rejected)


def _named_record(columns: _Columns, named: ColumnsConfig) -> Record | None:
    if named.messages:
        return _from_messages(columns, named.messages)
    if named.text:
        return Document(columns.text(named.text))
    if not (named.prompt or named.response):
        return None
    prompt = named.prompt or columns.first(*(pair[0] for pair in PAIR_COLUMNS))
    response = named.response or columns.first(*(pair[1] for pair in PAIR_COLUMNS))
    if not (prompt and response):
        raise BadRowError(f"has the columns {columns.listing}. Set both data.columns.prompt and data.columns.response")
    return _from_pair(columns, prompt, response)


def _holds_rows(cell: list[Any]) -> bool:
    return bool(cell) and isinstance(cell[0], dict) and not KNOWN_COLUMNS.isdisjoint(map(plain_name, cell[0]))


def _recognised_record(columns: _Columns) -> Record:
    if name := columns.first(*CHAT_COLUMNS):
        return _from_messages(columns, name)
    pairs = [pair for pair in PAIR_COLUMNS if columns.left.keys() >= set(pair)]
    if "instruction" in [*columns.left, *columns.null] and ("input", "output") in pairs:
        pairs.remove(("input", "output"))
    if len(pairs) == 1:
        return _from_pair(columns, *pairs[0])
    if not pairs and "text" in columns.left:
        return Document(columns.text("text"))
    if not pairs and (null := KNOWN_COLUMNS.intersection(columns.null)):
        raise BadRowError(f"the column {min(null)!r} is null")
    if not pairs and {"role", "content"} <= columns.left.keys():
        raise BadRowError('is a single message. Save each chat as one object, {"messages": [...]}')
    tables = [name for name, cell in columns.left.items() if isinstance(cell, list) and _holds_rows(cell)]
    if not pairs and tables:
        raise BadRowError(f"holds its rows under the key {tables[0]!r}. Save that list as the file's whole content")
    raise BadRowError(
        f"its columns ({columns.listing}) fit {'several shapes' if pairs else 'no known shape'}. Name them with "
        "data.columns.prompt=NAME data.columns.response=NAME, or data.columns.messages or data.columns.text"
    )


def _media_cell(columns: _Columns, kind: Kind, named: ColumnsConfig) -> Any:
    if name := named.named().get(kind):
        return None if plain_name(name) in columns.null else columns.take(name)
    cells = {name: columns.left.pop(name) for name in (kind, f"{kind}s", f"{kind}_path") if name in columns.left}
    if len(filled := [name for name, cell in cells.items() if cell]) > 1:
        raise BadRowError(f"has both the columns {filled[0]!r} and {filled[1]!r}. Set data.columns.{kind}")
    return cells[filled[0]] if filled else None


def _with_media(record: Record, columns: _Columns, named: ColumnsConfig, folder: Path) -> Record:
    cells, members = {kind: _media_cell(columns, kind, named) for kind in KINDS}, columns.left.pop(MEMBERS, {})
    if not (isinstance(members, dict) and all(isinstance(member, Media) for member in members.values())):
        raise BadRowError(f"has the column {MEMBERS!r}, which Bridge reserves for shards")
    if isinstance(record, Preference):
        raise BadRowError("is a preference pair, and only the dpo recipe, which takes text alone, trains on those")
    if isinstance(record, Document):
        if not (members or any(cells.values())):
            return record
        record = Chat([{"role": "user", "content": ""}, {"role": "assistant", "content": record.text}])  # a caption
    messages, media = Attachments(cells, members, folder).attach(record.messages)
    return Chat(messages, record.tools, media)


def recognise(row: Any, named: ColumnsConfig, media_folder: Path | None = None) -> tuple[Record, list[str]]:
    """The record that a row holds, and the columns it leaves unused.

    Media are refused unless there is a `media_folder`, from which their paths start.
    """
    if isinstance(row, BadRowError):
        raise row
    if isinstance(row, Chat | Preference | Document):  # a part may yield finished records
        return row, []
    if not isinstance(row, dict):
        raise BadRowError(f"should be an object with named columns, but is {str(row)[:40]!r}")
    columns = _Columns(row, media_folder is not None)
    if columns.left and all(isinstance(cell, dict) and "0" in cell for cell in columns.left.values()):
        raise BadRowError('holds a whole table by column. In pandas, save it with to_json(orient="records")')
    if not media_folder and (media := [name for name in MEDIA_COLUMNS if columns.left.get(name)]):
        raise BadRowError(f"has the column {media[0]!r}, and this recipe trains on text alone")
    record: Record
    if "chosen" in columns.left and "rejected" in columns.left and not (named.response or named.messages or named.text):
        record = _preference(columns, named)
    else:
        record = _named_record(columns, named) or _recognised_record(columns)
    if media_folder:
        record = _with_media(record, columns, named, media_folder)
    return record, list(columns.left)


def as_row(record: Record) -> dict[str, Any]:
    """The row that `recognise` turns back into this record."""
    if isinstance(record, Document):
        return {"text": record.text}
    chat = record if isinstance(record, Chat) else record.prompt
    tools = {"tools": chat.tools} if chat.tools else {}
    if isinstance(record, Chat):
        return {"messages": chat.messages, **tools}
    return {"prompt": chat.messages, "chosen": record.chosen, "rejected": record.rejected, **tools}
