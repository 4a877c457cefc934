"""Messages for the user. Their text is printed as text: no markup, and no control characters from data."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with its control characters escaped, so that data cannot steer a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def counted(count: int, noun: str) -> str:
    """Such as "1 rank" or "2 ranks"."""
    return f"{count} {noun}s" if count > 1 else f"{count} {noun}"


def say(message: str = "") -> None:
    """Prints a message on rank 0, and so once for the whole run."""
    if os.environ.get("RANK", "0") == "0":
        print(printable(message), flush=True)


def say_warning(message: str) -> None:
    """Prints a warning to stderr, on whichever rank calls it."""
    _LossyStream(sys.stderr).write(f"Warning: {printable(message)}\n")


def say_error(message: str) -> None:
    """Prints an error to stderr, on whichever rank calls it."""
    _LossyStream(sys.stderr).write(f"Error: {printable(message)}\n")
    _flush_or_discard(sys.stderr)


class _LossyStream:
    """Wraps a stream, and ignores any failure to write to it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()


def _flush_or_discard(stream: TextIO) -> None:
    """What a dead stream still holds would fail again when Python exits, and change the exit status."""
    try:
        stream.flush()
    except OSError:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


@contextmanager
def lossy_output() -> Iterator[None]:
    """Inside, printing to a closed pipe, a closed terminal or a full disk loses the text and nothing else."""
    stdout: Any = _LossyStream(sys.stdout)
    stderr: Any = _LossyStream(sys.stderr)
    try:
        with redirect_stdout(sys.stdout and stdout), redirect_stderr(sys.stderr and stderr):
            yield
    finally:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            _flush_or_discard(stream)
