"""Bytes to text: decompression, encodings and lines, in bounded memory."""

import codecs
import gzip
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from bridge.data.rows import MAX_ROW_SIZE, MAX_ROW_SIZE_TEXT, ReadOptions, Row
from bridge.errors import DataError

COMPRESSIONS = (".gz", ".zst", ".zstd")
CHUNK_BYTES = 1 << 20
DOCUMENT_CHARS = 1 << 20
STRAY_BYTES = "holds bytes that are not UTF-8, unlike the rest of the file"

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OTHER_FORMATS = {b"PK\x03\x04": "a zip archive or Excel workbook", b"PAR1": "a Parquet file", b"%PDF-": "a PDF"}
# Decoding with `surrogateescape` leaves each byte that is not UTF-8 as one of these.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_STRAY_RUN = re.compile("[\udc80-\udcff]{4}")
_MULTIBYTE = re.compile("[^\x00-\x7f\udc80-\udcff]")


def _byte_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        magic = file.peek(4)[:4]
        stream: io.BufferedIOBase = file
        if magic.startswith(b"\x1f\x8b"):
            stream = gzip.GzipFile(fileobj=file)
        elif magic == b"\x28\xb5\x2f\xfd":
            stream = pa.CompressedInputStream(file, "zstd")
        while chunk := stream.read(CHUNK_BYTES):
            yield chunk


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[:64:2].count(0), head[1:64:2].count(0)
    if max(even, odd) > len(head[:64]) // 4 and min(even, odd) == 0:
        return "utf-16-be" if even else "utf-16-le"
    return None


def _decode(head: bytes, rest: Iterable[bytes], encoding: str, errors: str) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(encoding)(errors)
    yield decoder.decode(head).removeprefix("\ufeff")
    yield from map(decoder.decode, rest)
    yield decoder.decode(b"", final=True)


def _utf8_or_windows(chunks: Iterable[str], path: Path, options: ReadOptions) -> Iterator[str]:
    """The first text outside ASCII decides. In a UTF-8 file, stray bytes stay and spoil only their row."""
    is_windows: bool | None = None
    for chunk in chunks:
        if is_windows is None and not chunk.isascii():
            is_windows = _MULTIBYTE.search(chunk) is None
            if is_windows:
                options.notify(f"{path} is not UTF-8 and was read as Windows-1252 (data.encoding overrides this)")
        if is_windows and _STRAY_RUN.search(chunk):
            raise DataError(f"{path} is neither UTF-8 nor Western European text. Name its encoding in data.encoding.")
        if is_windows and _MULTIBYTE.search(chunk):
            raise DataError(f"{path} mixes UTF-8 with another encoding. Save it again as UTF-8.")
        yield chunk.encode("utf-8", "surrogateescape").decode("cp1252") if is_windows else chunk


def text_chunks(path: Path, options: ReadOptions) -> Iterator[str]:
    chunks = _byte_chunks(path)
    head = next(chunks, b"")
    for magic, kind in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise DataError(f"{path} is {kind}, not the text its name promises.")
    if encoding := options.encoding or _wide_encoding(head):
        return _decode(head, chunks, encoding, "strict")
    return _utf8_or_windows(_decode(head, chunks, "utf-8", "surrogateescape"), path, options)


def split_lines(chunks: Iterable[str], path: Path) -> Iterator[str]:
    """Lines with their endings. Only LF, CR and CRLF end one: U+2028 and its kin are text."""
    count = size = 0
    unfinished: list[str] = []
    for chunk in chunks:
        size += len(chunk)
        unfinished.append(chunk)
        if "\n" in chunk or "\r" in chunk:
            *lines, last = io.StringIO("".join(unfinished), newline="").readlines()
            count += len(lines)
            yield from lines
            unfinished, size = [last], len(last)
        if size > MAX_ROW_SIZE:
            line = count + 1 + unfinished[0].endswith(("\n", "\r"))
            raise DataError(f"{path}, line {line}: longer than {MAX_ROW_SIZE_TEXT}.")
    yield from io.StringIO("".join(unfinished), newline="")


def has_stray_bytes(text: str) -> bool:
    return not text.isascii() and _STRAY_BYTE.search(text) is not None


def read_documents(path: Path, options: ReadOptions) -> Iterator[Row]:
    """A text file is one document. Past a million characters, the next line starts another."""
    first_line, size = 1, 0
    lines: list[str] = []
    for line in split_lines(text_chunks(path, options), path):
        if size >= DOCUMENT_CHARS and line.strip():
            yield Row(first_line, {"text": "".join(lines)})
            first_line, size, lines = first_line + len(lines), 0, []
        lines.append(line.replace("\r\n", "\n").replace("\r", "\n"))
        size += len(line)
    if last := "".join(lines).rstrip():
        yield Row(first_line, {"text": last})
