"""Runs the commands and scripts of a page of the manual, in order, in the working directory."""

import contextlib
import re
import shlex
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page: str, language: str) -> list[str]:
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", (ROOT / page).read_text())


def _steps(text: str) -> Iterator[tuple[str, str]]:
    for language, block in re.findall(r"(?ms)^```(sh|python)\n(.*?)^```$", text):
        if language == "python":
            yield language, block
        else:
            yield from ((language, line) for line in block.replace("\\\n", " ").splitlines() if line.strip())


def run_bridge(*words: str) -> None:
    """In this process, since a new one takes ten seconds to import its libraries."""
    from bridge.training.cli import app

    with contextlib.ExitStack() as redirection:
        if words[-2:-1] == (">",):
            redirection.enter_context(contextlib.redirect_stdout(redirection.enter_context(Path(words[-1]).open("w"))))
            words = words[:-2]
        assert not app(list(words), standalone_mode=False), f"bridge {shlex.join(words)} failed"


def run_page(page: str, replace: Mapping[str, object] | None = None, skip: tuple[str, ...] = ()) -> int:
    """Returns how many ran. `replace` swaps in toy models and short runs; `skip` leaves out what starts so.

    An entry of either that matches nothing is an error, so a test cannot drift from its page.
    """
    text = (ROOT / page).read_text()
    for old, new in (replace or {}).items():
        assert old in text, f"{page} no longer says {old}"
        text = text.replace(old, str(new))
    steps, names = list(_steps(text)), {"__name__": "__main__"}
    for prefix in skip:
        assert any(code.startswith(prefix) for _, code in steps), f"nothing in {page} starts with {prefix}"
    steps = [(language, code) for language, code in steps if not code.startswith(skip)]
    for language, code in steps:
        if language == "python":
            exec(compile(code, page, "exec"), names)
        elif code.startswith("bridge "):
            run_bridge(*shlex.split(code, comments=True)[1:])
        else:
            subprocess.run(["bash", "-c", code], check=True)
    return len(steps)
