"""Messages for the user. Their text is printed as text: no markup, and no control characters from data."""

import os
import re
import sys

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(message: str = "") -> None:
    """Prints once for the whole run."""
    if os.environ.get("RANK", "0") == "0":
        print(printable(message), flush=True)


def say_error(message: str) -> None:
    sys.stderr.write(f"Error: {printable(message)}\n")
    sys.stderr.flush()
