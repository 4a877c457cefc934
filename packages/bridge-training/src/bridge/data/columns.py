"""A row's cells, taken one by one as text, turns or tools, so that what is left over can be named."""

import re
from dataclasses import dataclass, field
from typing import Any

from bridge.data.attachments import MEMBERS
from bridge.data.cells import as_flag, as_text, is_missing, list_of_objects, with_plain_names
from bridge.data.json_values import parse_json, unpack_json
from bridge.data.messages import ROLES, Message, MessageReader
from bridge.data.rows import BadRowError, FlatRow, plain_name
from bridge.data.tools import read_tools
from bridge.errors import some_of

_OPENS_MESSAGES = re.compile(r"\s*\[\s*\{")
_NAMES_A_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](user|assistant|human|gpt)["']""")
_OPENS_A_LIST_OF_TURNS = re.compile(r"\s*\[\s*[\[{\]]")


@dataclass
class Leftovers:
    """What a row held beside its record, and how a doubtful cell was read."""

    columns: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    """Those inside messages, parts and calls."""
    notes: list[str] = field(default_factory=list)


def _looks_like_messages(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_OPENS_MESSAGES.match(cell) and _NAMES_A_ROLE.search(cell))


def _could_be_turns_of(cell: str, role: str) -> bool:
    """Whether the whole text is a list of messages that ends a prompt, or that starts a reply."""
    if cell.startswith("[{'") and cell.endswith("}]"):  # Python's spelling, which is refused with advice
        return True
    try:
        messages = list_of_objects(parse_json(cell), "it")
        edge = with_plain_names(messages[0 if role == "assistant" else -1], {"from": "role"})
    except BadRowError:
        return False
    return (ROLES.get(plain_name(str(edge.get("role")))) == "assistant") == (role == "assistant")


class Columns:
    def __init__(self, row: dict[str, Any], takes_media: bool) -> None:
        self.left = with_plain_names(row)
        self.missing = {plain_name(name): value for name, value in row.items() if is_missing(value)}
        self._row = row
        self._reader = MessageReader(takes_media)
        self._turn_columns: set[str] = set()

    @property
    def listing(self) -> str:
        return some_of((repr(name) for name in self._row if name != MEMBERS), shown=20) or "none"

    @property
    def leftovers(self) -> Leftovers:
        return Leftovers(list(self.left), self._reader.unused_keys, self._reader.notes)

    def first(self, *names: str) -> str | None:
        return next((name for name in names if name in self.left), None)

    def missing_error(self, name: str) -> BadRowError:
        value = "null" if self.missing[name] is None else "NaN, which marks a missing value"
        return BadRowError(f"the column {name!r} is {value}")

    def take(self, name: str) -> Any:
        name = plain_name(name)
        if name in self.missing:
            raise self.missing_error(name)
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

    def unwrap(self, name: str) -> None:
        """Some stacks nest `messages` and `tools` in one object. Its other keys become columns."""
        name = plain_name(name)
        cell = self.left.get(name)
        inner = with_plain_names(cell) if isinstance(cell, dict) else {}
        if "messages" in inner:
            self.left[name] = inner.pop("messages")
            self.left |= inner

    def messages(self, name: str) -> list[Message]:
        name = plain_name(name)
        self.left[name] = unpack_json(self.take(name))
        self.unwrap(name)
        return self._reader.read(self.take(name), name)

    def conversation(self, name: str) -> list[Message]:
        """A whole chat. A column `loss_mask` may hold a flag for each of its messages."""
        name = plain_name(name)
        flags = self.left.get("loss_mask")
        if not isinstance(flags, list) or "input_ids" in self.left:  # beside those, its flags are for tokens
            return self.messages(name)
        self.left[name] = unpack_json(self.take(name))
        self.unwrap(name)
        items = list_of_objects(self.take(name), f"the column {name!r}")
        if len(flags) != len(items) or any(as_flag(flag) is None for flag in flags):
            raise BadRowError(f"the column 'loss_mask' should hold a 0 or a 1 for each of the {len(items)} messages")
        flagged = [
            item if as_flag(flag) else item | {"loss_mask": False}
            for item, flag in zip(items, self.take("loss_mask"), strict=True)
        ]
        return self._reader.read(flagged, name)

    def pair_up(self, *names: str) -> None:
        """Where each of these columns holds messages, text that looks like messages is no coincidence."""
        cells = {plain_name(name): self.left.get(plain_name(name)) for name in names}
        if all(isinstance(cell, list | dict) or _looks_like_messages(cell) for cell in cells.values()):
            self._turn_columns.update(cells)

    def turns(self, name: str, role: str) -> list[Message]:
        """A cell that holds one turn's text, a message or a list of messages."""
        name = plain_name(name)
        cell = self.left.get(name)
        if isinstance(cell, list | dict) or name in self._turn_columns:
            return self.messages(name)
        if isinstance(cell, str) and _looks_like_messages(cell):
            # A CSV file has no other way to hold a list. Any other format would have held the list itself.
            if isinstance(self._row, FlatRow) and _could_be_turns_of(cell, role):
                self._reader.notes.append(f"JSON lists of messages in the column {name!r} were read as turns")
                return self.messages(name)
            self._reader.notes.append(f"text that looks like a list of messages in the column {name!r} stays text")
        return [{"role": role, "content": self.text(name)}]

    def history(self) -> list[Message]:
        """Earlier exchanges, as pairs of a question and its reply or as messages. Prose is no history of the chat."""
        cell = self.left.get("history")
        if not (isinstance(cell, list) or (isinstance(cell, str) and _OPENS_A_LIST_OF_TURNS.match(cell))):
            return []
        items: list[Any] = []
        for entry in unpack_json(self.take("history")):
            if isinstance(entry, dict):
                items.append(entry)
            elif isinstance(entry, list) and len(entry) == 2:
                items += [{"role": "user", "content": entry[0]}, {"role": "assistant", "content": entry[1]}]
            else:
                raise BadRowError("the column 'history' should hold pairs of a question and its reply, or messages")
        return self._reader.read(items, "history")

    def tools(self) -> list[dict[str, Any]] | None:
        """Those of the columns, and of the messages read so far."""
        schemas = read_tools(self.left.pop("tools", None))
        functions = self.left.get("functions")
        if isinstance(functions, list | str) and re.search(r"""["']name["']\s*:""", str(functions)):
            schemas += [schema for schema in read_tools(self.take("functions")) if schema not in schemas]
        for schema in self._reader.tools:
            if schema not in schemas:
                schemas.append(schema)
        return schemas or None
