"""Bytes to text: decompression, encodings and lines, in bounded memory."""

import codecs
import gzip
import io
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path

import charset_normalizer
import pyarrow as pa

from bridge.data.rows import MAX_ROW_SIZE, MAX_ROW_SIZE_TEXT, ReadOptions, Row
from bridge.errors import DataError

COMPRESSIONS = (".gz", ".zst", ".zstd")
CHUNK_BYTES = 1 << 20
SAMPLE_CHUNKS = 16
"""How many of a file's first chunks tell its encoding."""
DOCUMENT_CHARS = 1 << 20
STRAY_BYTES = "holds bytes that are not UTF-8, or whatever else the file was read as (data.encoding sets that)"

ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
"""What is read without `data.encoding`. Only with ASCII in the list does the library try UTF-8 ahead of the rest."""
_OTHER_FORMATS = {b"PK\x03\x04": "a zip archive or Excel workbook", b"PAR1": "a Parquet file", b"%PDF-": "a PDF"}
# Decoding with `surrogateescape` leaves each byte that does not fit as one of these, which spoils only its row.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
# Two bytes that are in the middle of no character, in any of `ENCODINGS`.
_CHARACTER_START = re.compile(rb"[^\x80-\xbf\xdc-\xdf][^\xdc-\xdf]")


def _byte_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        magic = file.peek(4)[:4]
        stream: io.BufferedIOBase = file
        if magic.startswith(b"\x1f\x8b"):
            stream = gzip.GzipFile(fileobj=file)
        elif magic == b"\x28\xb5\x2f\xfd":
            stream = pa.CompressedInputStream(file, "zstd")
        yield from iter(partial(stream.read, CHUNK_BYTES), b"")


def _whole_characters(head: bytes) -> bytes:
    """The start of a longer file, without the character that reading it may have cut in two."""
    for end in range((len(head) - 2) // 4 * 4, 0, -4):
        if _CHARACTER_START.match(head, end):
            return head[:end]
    return head


def _encoding_of(sample: bytes, path: Path, options: ReadOptions) -> str:
    match = charset_normalizer.from_bytes(
        sample,
        cp_isolation=ENCODINGS,
        steps=16,  # its default of 5 pieces of 512 bytes declines more Windows-1252 text
        chunk_size=2048,
        threshold=0.05,  # with more, a line of Cyrillic or of UTF-8 arithmetic passes for Windows-1252
        preemptive_behaviour=False,  # a row may quote an HTML header that declares a charset
    ).best()
    if match is None:
        raise DataError(
            f"{path} does not look like UTF-8, UTF-16 or Windows-1252 text. Name its encoding in data.encoding "
            "(utf-8, if only a few of its bytes are damaged)."
        )
    if match.encoding in ("ascii", "utf_8"):
        return "utf_8"
    if not match.bom:
        name = "Windows-1252" if match.encoding == "cp1252" else match.encoding.upper().replace("_", "-")
        options.notify(f"{path} was read as {name}, not as UTF-8 (data.encoding overrides this)")
    return match.encoding


def _decode(chunks: Iterator[bytes], encoding: str) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
    yield decoder.decode(next(chunks, b"")).removeprefix("\ufeff")
    yield from map(decoder.decode, chunks)
    yield decoder.decode(b"", final=True)


def text_chunks(path: Path, options: ReadOptions) -> Iterator[str]:
    """A file's text, decompressed and decoded, a chunk at a time."""
    rest = _byte_chunks(path)
    first_chunks = list(islice(rest, SAMPLE_CHUNKS))
    head = b"".join(first_chunks)
    for magic, kind in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise DataError(f"{path} is {kind}, not the text its name promises.")
    sample = _whole_characters(head) if len(first_chunks) == SAMPLE_CHUNKS else head
    encoding = options.encoding or _encoding_of(sample, path, options)
    return _decode(chain(first_chunks, rest), encoding)


def _drained(pieces: list[str]) -> str:
    """Joins the pieces and empties their list, so that a long line is held once."""
    text = "".join(pieces)
    pieces.clear()
    return text


def split_lines(chunks: Iterable[str], path: Path) -> Iterator[str]:
    """Lines with their endings. Only LF, CR and CRLF end one: U+2028 and its kin are text."""
    count = 0
    size = 0
    unfinished: list[str] = []
    carried = ""
    for chunk in chunks:
        # A CR waits for the next chunk, which may start with its LF. Only chunks go through StringIO, as it takes
        # four bytes for each character.
        text = carried + chunk
        carried = "\r" if text.endswith("\r") else ""
        for piece in io.StringIO(text.removesuffix(carried), newline=""):
            unfinished.append(piece)
            size += len(piece)
            if size > MAX_ROW_SIZE:
                raise DataError(f"{path}, line {count + 1}: longer than {MAX_ROW_SIZE_TEXT}.")
            if piece.endswith(("\n", "\r")):
                count += 1
                size = 0
                yield _drained(unfinished)
    if unfinished or carried:
        yield _drained(unfinished) + carried


def has_stray_bytes(text: str) -> bool:
    """Whether a text held bytes that did not fit its encoding."""
    return not text.isascii() and _STRAY_BYTE.search(text) is not None


def read_documents(path: Path, options: ReadOptions) -> Iterator[Row]:
    """A text file is one document. Past a million characters, the next line starts another."""
    first_line = 1
    size = 0
    lines: list[str] = []
    for line in split_lines(text_chunks(path, options), path):
        if size >= DOCUMENT_CHARS and line.strip():
            yield Row(first_line, {"text": "".join(lines)})
            first_line += len(lines)
            size = 0
            lines = []
        lines.append(line.replace("\r\n", "\n").replace("\r", "\n"))
        size += len(line)
    last = "".join(lines).rstrip()
    if last:
        yield Row(first_line, {"text": last})
