"""JSON Lines, a JSON array, or indented objects one after another: the content decides, not the name."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import ijson
from ijson.backends.python import EOF, Lexer

from bridge.data.formats.text import STRAY_BYTES, has_stray_bytes, split_lines, text_chunks
from bridge.data.json_values import MAX_DEPTH, TOO_DEEP, parse_json
from bridge.data.messages import is_message
from bridge.data.rows import MAX_ROW_SIZE, MAX_ROW_SIZE_TEXT, BadRowError, Position, ReadOptions, Row, plain_name
from bridge.errors import DataError

_INDENTED_OBJECT = re.compile(r'\{\s*\n\s*"|\{[^\n]*[\[{,]\r?\n[ \t]')
_DEPTH_CHANGES = {"[": 1, "{": 1, "]": -1, "}": -1}
_TOO_LONG = f"longer than {MAX_ROW_SIZE_TEXT}"
_CUT_SHORT = "a bracket or a quote is never closed; the file may be cut short"


def _parsed(text: str) -> Any:
    if has_stray_bytes(text):
        return BadRowError(STRAY_BYTES)
    try:
        return parse_json(text)
    except BadRowError as error:
        return error


def _tokens(chunks: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Each token's offset and text.

    ijson's lexer only: its parsers refuse NaN, respell numbers, and turn half a surrogate pair into "?".
    """
    found = ijson.sendable_list()
    lexer = Lexer(found)
    unfinished = 0
    try:
        for chunk in chunks:
            # The lexer frees its buffer when a piece ends outside a string, as one that ends a row does.
            for piece in filter(None, chunk.rpartition("}")):
                lexer.send(piece)
            unfinished = 0 if found else unfinished + len(chunk)
            if unfinished > MAX_ROW_SIZE:
                raise BadRowError(_TOO_LONG)
            yield from found
            found.clear()
    finally:
        with suppress(ijson.IncompleteJSONError):
            lexer.close()
    if EOF not in found:
        raise BadRowError(_CUT_SHORT)
    yield from found[:-1]


def _value_text(first: tuple[int, str], tokens: Iterator[tuple[int, str]]) -> str:
    """The text of the value that starts with the token `first`."""
    start, _ = first
    end = start
    depth = 0
    pieces = []
    for offset, token in chain([first], tokens):
        pieces.append(token if offset == end else f" {token}")
        end = offset + len(token)
        depth += _DEPTH_CHANGES.get(token, 0)
        if depth <= 0:
            return "".join(pieces)
        if depth > MAX_DEPTH:
            raise BadRowError(TOO_DEEP)
        if end - start > MAX_ROW_SIZE:
            raise BadRowError(_TOO_LONG)
    raise BadRowError(_CUT_SHORT)


def _items(tokens: Iterator[tuple[int, str]]) -> Iterator[str]:
    """The text of each item of the array that has just been opened."""
    follows_item = False
    for offset, token in tokens:
        if token == "]":
            return
        if not follows_item:
            yield _value_text((offset, token), tokens)
        elif token != ",":
            raise BadRowError("expected a comma or ] after the row before it")
        follows_item = not follows_item
    raise BadRowError(_CUT_SHORT)


def _array_rows(items: Iterator[str], options: ReadOptions) -> Iterator[Any]:
    """An array of messages is one chat. Any other array holds rows."""
    first_text = next(items, None)
    if first_text is None:
        return
    first = _parsed(first_text)
    if not (is_message(first) and options.named_columns.isdisjoint(map(plain_name, first))):
        yield first
        yield from map(_parsed, items)
        return
    texts = [first_text]
    size = len(first_text)
    for text in items:
        texts.append(text)
        size += len(text)
        if size > MAX_ROW_SIZE:
            raise BadRowError(_TOO_LONG)
    yield _parsed(f"[{','.join(texts)}]")


def _numbered_rows(chunks: Iterable[str], path: Path, options: ReadOptions) -> Iterator[Row]:
    tokens = _tokens(chunks)
    number = 1
    try:
        for offset, token in tokens:
            if token == "\ufeff":
                continue
            if token == "[":
                values = _array_rows(_items(tokens), options)
            else:
                values = iter([_parsed(_value_text((offset, token), tokens))])
            for value in values:
                yield Row(Position(number), value)
                number += 1
    except BadRowError as error:
        raise DataError(f"{path}, row {number}: {error}.") from None


def read_json(path: Path, options: ReadOptions) -> Iterator[Row]:
    """The rows of a JSON or JSON Lines file."""
    chunks = text_chunks(path, options)
    head = next(chunks)
    chunks = chain([head], chunks)
    if head.lstrip().startswith("[") or _INDENTED_OBJECT.match(head.lstrip()):
        yield from _numbered_rows(chunks, path, options)
        return
    for number, line in enumerate(split_lines(chunks, path), 1):
        # Joining files that each start with a byte order mark leaves marks at the start of lines.
        text = line.removeprefix("\ufeff").strip()
        if text:
            yield Row(number, _parsed(text))
