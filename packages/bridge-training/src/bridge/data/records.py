"""Recognises a row by its columns: a chat, a preference pair or a document."""

import difflib
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bridge.data.attachments import KINDS, MEMBERS, Attachments, Kind, Media
from bridge.data.cells import as_flag, list_of_objects, with_plain_names
from bridge.data.columns import Columns, Leftovers
from bridge.data.config import ColumnsConfig
from bridge.data.media import AUDIO_SUFFIXES, IMAGE_SUFFIXES, VIDEO_SUFFIXES
from bridge.data.media_files import WHOLE
from bridge.data.media_settings import TIME_KEY, as_seconds, excerpt_of
from bridge.data.messages import MEDIA_KEYS, Message
from bridge.data.rows import BadRowError, plain_name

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
KNOWN_COLUMNS = frozenset({*CHAT_COLUMNS, *(c for pair in PAIR_COLUMNS for c in pair), "chosen", "rejected", "text"})

_LAST_RESORT_PAIR = ("query", "response")
_SIDES = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"))
_TRANSCRIPT_TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
_SUFFIXES: dict[Kind, tuple[str, ...]] = {"image": IMAGE_SUFFIXES, "video": VIDEO_SUFFIXES, "audio": AUDIO_SUFFIXES}


@dataclass
class Chat:
    """A conversation, with the tools that it may call and its media."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    media: list[Media] = field(default_factory=list)
    """One for each of `attachments.MARKS` in the messages, in order."""


@dataclass
class Preference:
    """A prompt with a better and a worse reply."""

    prompt: Chat
    chosen: list[Message]
    rejected: list[Message]


@dataclass
class Document:
    """Plain text, with no roles."""

    text: str


type Record = Chat | Preference | Document


def as_context(messages: list[Message]) -> list[Message]:
    """The messages, with every reply left out of the loss."""
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def _chat(columns: Columns, messages: list[Message]) -> Chat:
    if not messages:
        raise BadRowError("has no messages")
    system = columns.optional_text(*SYSTEM_COLUMNS)
    if system:
        opening = {"role": "system", "content": system}
        if messages[0]["role"] != "system":
            messages = [opening, *messages]
        elif messages[0] != opening:
            raise BadRowError("has a system column and a different system message")
    return Chat(messages, columns.tools())


def _prompt(columns: Columns, name: str) -> list[Message]:
    messages = columns.messages(name) if name in CHAT_COLUMNS else columns.turns(name, "user")
    extra = columns.optional_text("input", "context") if name == "instruction" else ""  # Alpaca's second half
    if extra.strip() and messages:
        said = messages[-1]["content"]
        messages[-1]["content"] = [*said, f"\n\n{extra}"] if isinstance(said, list) else f"{said}\n\n{extra}"
    return messages


def _with_history(columns: Columns, prompt: list[Message]) -> list[Message]:
    opening = 1 if prompt and prompt[0]["role"] == "system" else 0
    return prompt[:opening] + columns.history() + prompt[opening:]


def _from_pair(columns: Columns, prompt: str, response: str) -> Chat:
    columns.pair_up(prompt, response)
    # Replies inside a prompt are context, as in TRL. Those of a history are taught, as in LLaMA-Factory.
    context = as_context(_prompt(columns, prompt))
    return _chat(columns, _with_history(columns, context) + columns.turns(response, "assistant"))


def _transcript(cell: Any) -> list[Message] | None:
    """The turns of a text in which `Human:` and `Assistant:` each follow a blank line, as in HH-RLHF."""
    if not isinstance(cell, str):
        return None
    before, *pieces = _TRANSCRIPT_TURN.split(cell)
    speakers = pieces[::2]
    if before or speakers[:1] != ["Human"] or "Assistant" not in speakers:
        return None
    return [{"role": speaker, "content": text} for speaker, text in zip(speakers, pieces[1::2], strict=True)]


def _first_difference(chosen: list[Message], rejected: list[Message]) -> int:
    """The number of the first message that differs, or 0 if one side is the start of the other."""
    for number, (one, other) in enumerate(zip(chosen, rejected, strict=False)):
        if one != other:
            return number
    return 0


def _preference(columns: Columns, named: ColumnsConfig, sides: tuple[str, str]) -> Preference:
    name = named.prompt or columns.first("prompt", "question", "instruction", *CHAT_COLUMNS, "input", "query")
    transcripts = {side: _transcript(columns.left[side]) for side in sides}
    if all(transcripts.values()):
        columns.left |= transcripts
    columns.pair_up(*sides)
    columns.pair_up(*sides, name or sides[0])
    chosen, rejected = (columns.turns(side, "assistant") for side in sides)
    if chosen == rejected:
        raise BadRowError("chosen and rejected are the same")

    shared = _first_difference(chosen, rejected)
    if shared and chosen[0]["role"] != "assistant":  # both sides spell out the whole conversation
        prompt = chosen[:shared]
        chosen = chosen[shared:]
        rejected = rejected[shared:]
    elif name is None and "prompt" in columns.missing:
        raise columns.missing_error("prompt")
    elif name is None and all(side[:1] and side[0]["role"] == "assistant" for side in (chosen, rejected)):
        raise BadRowError(f"has no prompt for its pair; its columns are {columns.listing}. Set data.columns.prompt")
    else:
        prompt = _with_history(columns, _prompt(columns, name)) if name else []
    if any(side[:1] and side[0]["role"] != "assistant" for side in (chosen, rejected)):
        raise BadRowError("chosen and rejected have different prompts: they must first differ in a reply")
    return Preference(_chat(columns, prompt), chosen, rejected)


def _named_record(columns: Columns, named: ColumnsConfig) -> Record | None:
    """The record in the columns that `data.columns` names, if it names any."""
    if named.messages:
        return _chat(columns, columns.conversation(named.messages))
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


def _unknown_shape(columns: Columns, fits_several: bool) -> BadRowError:
    if not fits_several:
        missing = KNOWN_COLUMNS.intersection(columns.missing)
        if missing:
            return columns.missing_error(min(missing))
        if {"role", "content"} <= columns.left.keys():
            return BadRowError('is a single message. Save each chat as one object, {"messages": [...]}')
        tables = [name for name, cell in columns.left.items() if isinstance(cell, list) and _holds_rows(cell)]
        if tables:
            return BadRowError(f"holds its rows under the key {tables[0]!r}. Save that list as the whole file")
    return BadRowError(
        f"its columns ({columns.listing}) fit {'several shapes' if fits_several else 'no known shape'}. Name them with "
        "data.columns.prompt=NAME data.columns.response=NAME, or data.columns.messages or data.columns.text"
    )


def _require_instruction(columns: Columns, among_instructions: bool) -> None:
    """Refuses a row of `input` and `output` that looks like an Alpaca row that has lost its instruction."""
    if "instruction" in columns.missing:
        raise columns.missing_error("instruction")
    misspelt = difflib.get_close_matches("instruction", columns.left, n=1, cutoff=0.85)
    if misspelt:
        raise BadRowError(f"has the column {misspelt[0]!r}. Rename it instruction, or set data.columns.prompt")
    if among_instructions:
        raise BadRowError("has no instruction, unlike the rows around it")


def _unfold_exchanges(row: dict[str, Any]) -> dict[str, Any]:
    """The Cauldron and FineVision keep a chat under `texts`, as a list of `{user, assistant}`. Gives it as messages."""
    cell = row.get("texts")
    has_exchanges = isinstance(cell, list | str) and "assistant" in str(cell[:1] if isinstance(cell, list) else cell)
    if not has_exchanges or not KNOWN_COLUMNS.isdisjoint(with_plain_names(row)):
        return row
    messages = []
    for exchange in map(with_plain_names, list_of_objects(cell, "the column 'texts'")):
        if not exchange.keys() >= {"user", "assistant"}:
            raise BadRowError("the column 'texts' should hold exchanges, each with a user and an assistant")
        question = exchange.pop("user")
        reply = exchange.pop("assistant")
        messages += [{"role": "user", "content": question}, exchange | {"role": "assistant", "content": reply}]
    return {name: value for name, value in row.items() if name != "texts"} | {"messages": messages}


def _recognised_record(columns: Columns, has_media: bool, among_instructions: bool) -> Record:
    """The record in a row whose columns have well-known names."""
    name = columns.first(*CHAT_COLUMNS)
    if name:
        return _chat(columns, columns.conversation(name))
    pairs = [pair for pair in PAIR_COLUMNS if columns.left.keys() >= set(pair)]
    if "instruction" in columns.left and ("input", "output") in pairs:
        pairs.remove(("input", "output"))
    if pairs == [("input", "output")]:
        _require_instruction(columns, among_instructions)
    if len(pairs) == 1:
        return _from_pair(columns, *pairs[0])
    if pairs:
        raise _unknown_shape(columns, fits_several=True)
    name = columns.first("text", "caption") if has_media else columns.first("text")
    if name:
        return Document(columns.text(name))
    if columns.left.keys() >= set(_LAST_RESORT_PAIR):
        return _from_pair(columns, *_LAST_RESORT_PAIR)
    raise _unknown_shape(columns, fits_several=False)


def _refuse_bad_example(columns: Columns, is_unpaired_shape: bool) -> None:
    """Refuses a reply that is labelled as unwanted. Outside TRL's shape for KTO, a 0 is more likely a class."""
    for name in ("label", "kto_tag"):
        cell = columns.left.get(name)
        is_boolean = str(cell).strip().lower() == "false"
        if as_flag(cell) is False and (is_boolean or is_unpaired_shape or name == "kto_tag"):
            raise BadRowError(f"has the {name} {cell}, which marks a reply that the model should not learn")


def _media_cell(columns: Columns, kind: Kind, named: ColumnsConfig) -> Any:
    """Takes the cell that holds the row's items of one kind, if it has any."""
    name = named.named().get(kind)
    if name:
        return None if plain_name(name) in columns.missing else columns.take(name)
    cells = {name: columns.left.pop(name) for name in (kind, f"{kind}s", f"{kind}_path") if name in columns.left}
    filled = [name for name, cell in cells.items() if cell]
    if len(filled) > 1:
        raise BadRowError(f"has both the columns {filled[0]!r} and {filled[1]!r}. Set data.columns.{kind}")
    if filled:
        return cells[filled[0]]
    rarer_names = [f"{kind}_filepath", f"{kind}_file", f"{kind}_paths"]
    if kind == "video":
        rarer_names.append("frames")
    rarer = columns.first(*rarer_names)
    is_count = rarer == "frames" and not isinstance(columns.left[rarer], list)
    return columns.take(rarer) if rarer and not is_count else None


def _media_cells(columns: Columns, named: ColumnsConfig) -> dict[Kind, Any]:
    cells = {kind: _media_cell(columns, kind, named) for kind in KINDS}
    # The column of `datasets`' image, audio and video folders. Beside other media, it only says where they came from.
    file = columns.left.get("file_name")
    if isinstance(file, str) and not any(cells.values()) and not columns.left.get(MEMBERS):
        for kind, suffixes in _SUFFIXES.items():
            if "file_name" in columns.left and file.strip().lower().endswith(suffixes):
                cells[kind] = columns.take("file_name")
    return cells


def _with_media(record: Record, cells: dict[Kind, Any], members: Any, folder: Path) -> Record:
    if not (isinstance(members, dict) and all(isinstance(member, Media) for member in members.values())):
        raise BadRowError(f"has the column {MEMBERS!r}, which Bridge reserves for shards")
    if isinstance(record, Preference):
        messages, media = Attachments(cells, members, folder).attach(record.prompt.messages)
        chosen, chosen_media = Attachments({}, {}, folder).attach(record.chosen)
        rejected, rejected_media = Attachments({}, {}, folder).attach(record.rejected)
        if chosen_media or rejected_media:
            raise BadRowError("has media in chosen or rejected; a pair's media belong in its prompt")
        return Preference(Chat(messages, record.prompt.tools, media), chosen, rejected)
    if isinstance(record, Document):
        if not (members or any(cells.values())):
            return record
        record = Chat([{"role": "user", "content": ""}, {"role": "assistant", "content": record.text}])  # a caption
    messages, media = Attachments(cells, members, folder).attach(record.messages)
    return Chat(messages, record.tools, media)


def _take_excerpt(columns: Columns, record: Record) -> None:
    """Applies columns such as NeMo's `offset` and `duration` to the row's one recording, its one video, or both."""
    chat = record.prompt if isinstance(record, Preference) else record
    if not isinstance(chat, Chat):
        return
    used: set[str] = set()
    for kind in ("video", "audio"):
        places = [place for place, item in enumerate(chat.media) if item.kind == kind and item.excerpt == WHOLE]
        other = "audio_" if kind == "video" else "video_"
        times = {key: cell for key, cell in columns.left.items() if TIME_KEY.fullmatch(key) and other not in key}
        is_only_a_length = all("duration" in key for key in times)
        if not places or (is_only_a_length and (len(places) > 1 or not all(map(as_seconds, times.values())))):
            continue  # such as `duration: short`, which describes the row
        if len(places) > 1:
            raise BadRowError(
                f"has the column {min(times)!r} and {len(places)} {kind} files. Give times in their parts"
            )
        chat.media[places[0]] = replace(chat.media[places[0]], excerpt=excerpt_of(times))
        used.update(times)
    for key in used:
        columns.take(key)


def has_instruction(row: Any) -> bool:
    """Whether a row has Alpaca's three columns."""
    return isinstance(row, dict) and {"instruction", "input", "output"} <= {plain_name(name) for name in row}


def recognise(
    row: Any, named: ColumnsConfig, media_folder: Path | None = None, among_instructions: bool = False
) -> tuple[Record, Leftovers]:
    """The record that a row holds, and what it leaves unused.

    Media are refused unless there is a `media_folder`, from which their paths start. `among_instructions` says that
    other rows of the file are Alpaca's.
    """
    if isinstance(row, BadRowError):
        raise row
    if isinstance(row, Chat | Preference | Document):  # a part may yield finished records
        return row, Leftovers()
    if isinstance(row, list) and row and all(isinstance(item, dict) for item in row):
        row = {named.messages or "messages": row}
    if not isinstance(row, dict):
        raise BadRowError(f"should be an object with named columns, but is {str(row)[:40]!r}")
    names_text_columns = named.named().keys() - set(KINDS)
    if not names_text_columns:
        row = _unfold_exchanges(row)
    columns = Columns(row, media_folder is not None)
    if columns.left and all(isinstance(cell, dict) and "0" in cell for cell in columns.left.values()):
        raise BadRowError('holds a whole table by column. In pandas, save it with to_json(orient="records")')
    if not media_folder:
        for name in MEDIA_KEYS:
            if columns.left.get(name):
                raise BadRowError(f"has the column {name!r}, and this recipe trains on text alone")
    cells = _media_cells(columns, named) if media_folder else {}
    members = columns.left.pop(MEMBERS, {})
    is_unpaired_shape = "completion" in columns.left

    record: Record
    sides = next((sides for sides in _SIDES if columns.left.keys() >= set(sides)), None)
    if sides and not (named.response or named.messages or named.text):
        record = _preference(columns, named, sides)
    else:
        has_media = bool(members) or any(cells.values())
        record = _named_record(columns, named) or _recognised_record(columns, has_media, among_instructions)
    if isinstance(record, Chat):
        _refuse_bad_example(columns, is_unpaired_shape)
    if media_folder:
        record = _with_media(record, cells, members, media_folder)
        _take_excerpt(columns, record)
    return record, columns.leftovers


def as_row(record: Record) -> dict[str, Any]:
    """The row that `recognise` turns back into this record."""
    if isinstance(record, Document):
        return {"text": record.text}
    chat = record if isinstance(record, Chat) else record.prompt
    tools = {"tools": chat.tools} if chat.tools else {}
    if isinstance(record, Chat):
        return {"messages": chat.messages, **tools}
    return {"prompt": chat.messages, "chosen": record.chosen, "rejected": record.rejected, **tools}
