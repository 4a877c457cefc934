"""Runs the commands and scripts of a page of the manual, in order, in the working directory."""

import contextlib
import re
import shlex
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bridge.errors import UserError
from bridge.training.console import say_error

ROOT = Path(__file__).parents[2]
_NUMBER = re.compile(r"[-+]?\d[\d,.]*(e[-+]?\d+)?")


def blocks(page: str, language: str) -> list[str]:
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", (ROOT / page).read_text())


@dataclass(frozen=True)
class _Block:
    language: str
    code: str
    shown: str
    """What the page says that it prints: a `text` block directly below it."""

    @property
    def steps(self) -> list[str]:
        if self.language == "python":
            return [self.code]
        return [line for line in self.code.replace("\\\n", " ").splitlines() if line.strip()]


def _runnable_blocks(text: str) -> Iterator[_Block]:
    for language, code, shown in re.findall(r"(?ms)^```(sh|python)\n(.*?)^```$(?:\n+```text\n(.*?)^```$)?", text):
        yield _Block(language, code, shown)


def run_bridge(*words: str) -> None:
    """In this process, since a new one takes ten seconds to import its libraries."""
    from bridge.training.cli import app

    with contextlib.ExitStack() as redirection:
        if words[-2:-1] == (">",):
            redirection.enter_context(contextlib.redirect_stdout(redirection.enter_context(Path(words[-1]).open("w"))))
            words = words[:-2]
        assert not app(list(words), standalone_mode=False), f"bridge {shlex.join(words)} failed"


def _run_step(block: _Block, code: str, names: dict[str, Any]) -> None:
    if block.language == "python":
        exec(compile(code, "<manual>", "exec"), names)
    elif not code.startswith("bridge "):
        subprocess.run(["bash", "-c", code], check=True)
    else:
        try:
            run_bridge(*shlex.split(code, comments=True)[1:])
        except UserError as error:
            if "Error: " not in block.shown:
                raise
            say_error(str(error))


def _without_numbers(line: str) -> str:
    return " ".join(_NUMBER.sub("0", line).split())


def missing_lines(shown: str, printed: str) -> list[str]:
    """The lines of `shown` that were not printed. Numbers and spacing may differ, and `...` stands for any text."""
    printed_lines = [_without_numbers(line) for line in printed.splitlines()]
    missing = []
    for line in shown.splitlines():
        parts = [re.escape(_without_numbers(part)) for part in line.split("...")]
        pattern = re.compile(".*".join(parts))
        if line.strip() and not any(map(pattern.fullmatch, printed_lines)):
            missing.append(line)
    return missing


def run_page(
    page: str,
    replace: Mapping[str, object] | None = None,
    skip: tuple[str, ...] = (),
    capture: Any = None,
    unlike: tuple[str, ...] = (),
) -> int:
    """Returns how many ran. `replace` swaps in toy models and short runs; `skip` leaves out what starts so.

    An entry of either that matches nothing is an error, so a test cannot drift from its page.

    Given pytest's `capfd` as `capture`, each block must print what the page shows below it. `unlike` lists the starts
    of the lines that only the real model prints.
    """
    text = (ROOT / page).read_text()
    for old, new in (replace or {}).items():
        assert old in text, f"{page} no longer says {old}"
        text = text.replace(old, str(new))
    runnable = list(_runnable_blocks(text))
    all_steps = [code for block in runnable for code in block.steps]
    for prefix in skip:
        assert any(code.startswith(prefix) for code in all_steps), f"nothing in {page} starts with {prefix}"

    names = {"__name__": "__main__"}
    count = 0
    for block in runnable:
        steps = [code for code in block.steps if not code.startswith(skip)]
        for code in steps:
            _run_step(block, code, names)
        count += len(steps)
        if capture is not None and steps:
            printed = "".join(capture.readouterr())
            missing = [line for line in missing_lines(block.shown, printed) if not line.strip().startswith(unlike)]
            assert not missing, f"{page} shows {missing}, but this was printed:\n{printed}"
    return count


def stand_in(hub_name: str, toy: Path | str) -> None:
    """Makes a model's Hub name a folder in the working directory, so that a page's commands run as they are."""
    link = Path(hub_name)
    link.parent.mkdir(exist_ok=True)
    link.symlink_to(Path(toy).absolute())
