"""CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
from collections.abc import Iterator
from itertools import chain, islice, product
from pathlib import Path

from bridge.data.formats.text import STRAY_BYTES, has_stray_bytes, split_lines, text_chunks
from bridge.data.records import KNOWN_COLUMNS
from bridge.data.rows import MAX_ROW_SIZE, BadRowError, FlatRow, ReadOptions, Row, plain_name
from bridge.errors import DataError

DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 20


def _starts_with_header(lines: list[str], delimiter: str, known: frozenset[str]) -> bool:
    """Whether the first line names several columns, one of them known, and the first row has as many cells."""
    names = [plain_name(cell) for cell in next(csv.reader(lines[:1], delimiter=delimiter))]
    first_row = next(islice(csv.reader(lines, delimiter=delimiter), 1, None), [])
    later_names = names[1:]  # the first is empty above an index that pandas saved
    return bool(later_names and all(later_names) and known.intersection(names) and len(first_row) == len(names))


def _find_header(lines: list[str], known: frozenset[str]) -> tuple[int, str]:
    """The first line and delimiter giving the most known column names or, failing that, the most cells."""
    for delimiter in DELIMITERS:  # an ordinary first line needs no search, which could stray into a cell
        if _starts_with_header(lines, delimiter, known):
            return 0, delimiter

    def merit(candidate: tuple[int, str]) -> tuple[bool, int]:
        line, delimiter = candidate
        cells = next(csv.reader([lines[line]], delimiter=delimiter, skipinitialspace=True), [])
        names = {plain_name(cell) for cell in cells} - {""}
        known_names = names & known
        # Two known names settle it. More would let a data row outbid the header.
        return bool(known_names), min(len(known_names or names), 2)

    return max(product(range(len(lines)), DELIMITERS), key=merit)


def _as_record(header: list[str], cells: list[str]) -> FlatRow | BadRowError:
    if any(map(has_stray_bytes, cells)):
        return BadRowError(STRAY_BYTES)
    if [cell.removeprefix("\ufeff") for cell in cells] == header:
        return BadRowError("repeats the header")
    if any(cells[len(header) :]) or any(header[len(cells) :]):
        return BadRowError(f"has {len(cells)} cells under a header of {len(header)}; check its quotes and delimiters")
    named = zip(header, cells, strict=False)
    # A line break inside a cell follows the file's line endings, which are no part of the text.
    return FlatRow(
        (name or f"column {place}", cell.replace("\r\n", "\n").replace("\r", "\n"))
        for place, (name, cell) in enumerate(named, 1)
        if name or cell
    )


def _with_prose_joined(cells: list[str]) -> list[str]:
    """Joins cells that a comma and a space divide. In a file that does not pad its delimiters, that is prose."""
    joined = cells[:1]
    for cell in cells[1:]:
        if cell.startswith(" ") and joined[-1]:
            joined[-1] += f",{cell}"
        else:
            joined.append(cell)
    return joined


def _swallows_rows(cells: list[str], width: int) -> bool:
    """Whether a TSV record is just as well several rows, between two quotes that were meant as text."""
    lines = "\t".join(cells).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    filled = [line for line in lines if line]
    return width > 1 and len(filled) > 1 and all(line.count("\t") == width - 1 for line in filled)


def read_delimited(path: Path, options: ReadOptions) -> Iterator[Row]:
    """The rows of a CSV or TSV file, whose header and delimiter are found from its first lines."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    lines = split_lines(text_chunks(path, options), path)
    top = list(islice(lines, HEADER_WITHIN_LINES))
    if not top:
        return
    skipped, delimiter = _find_header(top, KNOWN_COLUMNS | options.named_columns)
    if delimiter not in top[skipped] and ".tsv" in map(str.lower, path.suffixes):
        delimiter = "\t"
    if any(line.strip() for line in top[:skipped]):
        options.notify(f"{path}: the header is on line {skipped + 1}; the text above it is not data")

    delimiters = top[skipped].count(delimiter)
    padded = delimiters > 0 and top[skipped].count(f"{delimiter} ") == delimiters
    if padded:
        options.notify(f"{path}: spaces after delimiters were read as padding, as they are in the header")
    reader = csv.reader(chain(top[skipped:], lines), delimiter=delimiter, skipinitialspace=padded, strict=True)
    header = next(reader)
    names = [plain_name(name) for name in header if name.strip()]
    repeated = [name for name in names if names.count(name) > 1]
    if repeated:
        raise DataError(f"{path}, line {skipped + 1}: two columns are named {repeated[0]!r}. Rename one.")
    has_noted_prose = False
    while True:
        number = skipped + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = f"{error}. A cell that starts with a quote must end with one, and double the quotes inside it"
            if skipped + reader.line_num > number:  # it ran on into other lines, which may have been rows
                raise DataError(f"{path}, line {number}: {problem}.") from None
            yield Row(number, BadRowError(problem))
            continue
        if cells is None:
            return
        last_line = skipped + reader.line_num
        if delimiter == "\t" and last_line > number and _swallows_rows(cells, len(header)):
            raise DataError(
                f"{path}, line {number}: a quote opens a cell that runs on to line {last_line}, but each of those "
                "lines looks like a row. Put such cells in quotes, and double the quotes inside them."
            )
        has_surplus = any(cell.strip() for cell in cells[len(header) :])
        joined = _with_prose_joined(cells) if has_surplus and delimiter == "," else None
        if joined is not None and len(joined) == len(header):
            cells = joined
            if not has_noted_prose:
                options.notify(f"{path}: in rows with too many cells, such as line {number}, ', ' was read as text")
            has_noted_prose = True
        if any(cell.strip() for cell in cells):
            yield Row(number, _as_record(header, cells))
