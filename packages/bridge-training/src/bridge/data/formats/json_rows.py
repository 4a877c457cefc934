"""JSON Lines, a JSON array, or indented objects one after another: the content decides, not the name."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from bridge.data.formats.text import STRAY_BYTES, has_stray_bytes, split_lines, text_chunks
from bridge.data.json_values import TOO_DEEP, parse_json
from bridge.data.rows import MAX_ROW_SIZE, MAX_ROW_SIZE_TEXT, BadRowError, ReadOptions, Row
from bridge.errors import DataError

_BOUNDARY_FINDER = json.JSONDecoder(parse_int=str, strict=False)
_SPACE = re.compile(r"[ \t\r\n]*")
_INDENTED_OBJECT = re.compile(r'\{\s*\n\s*"|\{[^\n]*[\[{,]\r?\n[ \t]')


def _json_row(number: int, text: str) -> Row:
    if has_stray_bytes(text):
        return Row(number, BadRowError(STRAY_BYTES))
    try:
        return Row(number, parse_json(text))
    except BadRowError as error:
        return Row(number, error)


class _Scanner:
    """Cuts values out of a stream of text while holding about one of them in memory."""

    def __init__(self, chunks: Iterator[str], path: Path) -> None:
        self.chunks, self.path = chunks, path
        self.text, self.position, self.line = "", 0, 1

    def error(self, reason: str, lines_ahead: int = 0) -> DataError:
        return DataError(f"{self.path}, line {self.line + lines_ahead}: {reason}.")

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            space = _SPACE.match(self.text, self.position)
            assert space is not None
            self.take(space.end() - self.position)
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def take(self, count: int) -> str:
        taken = self.text[self.position : self.position + count]
        self.position += count
        self.line += taken.count("\n")
        return taken

    def row(self) -> Row:
        self.peek()
        while True:
            try:
                _, end = _BOUNDARY_FINDER.raw_decode(self.text, self.position)
            except RecursionError:
                raise self.error(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                lines_ahead = self.text.count("\n", self.position, error.pos)
                may_continue = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if len(self.text) - self.position > MAX_ROW_SIZE:
                    raise self.error(f"longer than {MAX_ROW_SIZE_TEXT}") from None
                if not (may_continue and self._read_more()):
                    raise self.error(f"not valid JSON ({error.msg.removesuffix(' at')})", lines_ahead) from None
            else:
                return _json_row(self.line, self.take(end - self.position))

    def _read_more(self) -> bool:
        """At least doubles what is held, so that a long row is scanned only a few times."""
        parts, added = [self.text[self.position :]], 0
        while added <= len(parts[0]) and (chunk := next(self.chunks, None)) is not None:
            parts.append(chunk)
            added += len(chunk)
        self.text, self.position = "".join(parts), 0
        return added > 0


def _array_rows(scanner: _Scanner) -> Iterator[Row]:
    scanner.take(1)
    while scanner.peek() != "]":
        if not scanner.peek():
            raise scanner.error("the JSON array is never closed; the file may be cut short")
        yield scanner.row()
        if scanner.peek() == ",":
            scanner.take(1)
        elif scanner.peek() not in ("]", ""):
            raise scanner.error("expected a comma or ] after a row of the JSON array")
    scanner.take(1)


def read_json(path: Path, options: ReadOptions) -> Iterator[Row]:
    chunks = text_chunks(path, options)
    head = next(chunks)
    chunks = chain([head], chunks)
    if head.lstrip().startswith("[") or _INDENTED_OBJECT.match(head.lstrip()):
        scanner = _Scanner(chunks, path)
        while opening := scanner.peek():
            yield from _array_rows(scanner) if opening == "[" else [scanner.row()]
    else:
        for number, line in enumerate(split_lines(chunks, path), 1):
            # Joining files that each start with a byte order mark leaves marks at the start of lines.
            if text := line.removeprefix("\ufeff").strip():
                yield _json_row(number, text)
