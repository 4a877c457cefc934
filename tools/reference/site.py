"""Builds the manual as a searchable site with Zensical, and fails on a broken link or anchor.

The site has the README, the pages of docs/, a page of commands, and an API reference that is read from the source
without importing it.
"""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path

from reference.modules import PAGES

ROOT = Path(__file__).parents[2]
CONFIG = "zensical.toml"
_TABLE_ROW = re.compile(r"(?m)^\|.*")
_CODE_SPAN = re.compile(r"`[^`]*`")


def _unescape_pipes(page: str) -> str:
    """In a table, GitHub needs a backslash before a pipe even inside code. Python-Markdown would show it."""

    def in_row(row: re.Match[str]) -> str:
        return _CODE_SPAN.sub(lambda code: code[0].replace("\\|", "|"), row[0])

    return _TABLE_ROW.sub(in_row, page)


def _api_page(title: str, entries: tuple[str, ...]) -> str:
    directives = [f"::: {entry.replace(':', '.')}" for entry in entries]
    return "\n\n".join([f"# {title}", *directives]) + "\n"


def _commands_page() -> str:
    command = [
        sys.executable,
        "-m",
        "typer",
        "bridge.training.cli",
        "utils",
        "docs",
        "--name=bridge",
        "--title=Commands",
    ]
    return subprocess.check_output(command, text=True)


def gather_pages(root: Path, pages: Path) -> None:
    shutil.copytree(root / "docs", pages)
    shutil.copy(root / "LICENSE", pages)
    (pages / "index.md").write_text((root / "README.md").read_text().replace("](docs/", "]("))
    for page in pages.glob("*.md"):
        page.write_text(_unescape_pipes(page.read_text()))
    (pages / "commands.md").write_text(_commands_page())
    (pages / "api").mkdir()
    for title, entries in PAGES.items():
        name = title.lower().replace(" ", "-")
        (pages / f"api/{name}.md").write_text(_api_page(title, entries))


def _require_all_in_navigation(pages: Path, config: str) -> None:
    names = [str(page.relative_to(pages)) for page in pages.rglob("*.md")]
    listed = re.findall(r'"([\w/-]+\.md)"', config)
    unmatched = set(names) ^ set(listed)
    if unmatched:
        raise SystemExit(
            f"The nav of {CONFIG} must list exactly the pages. It differs in: {', '.join(sorted(unmatched))}"
        )


def main(arguments: list[str] | None = None, root: Path = ROOT) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--serve", action="store_true", help="then serve it at http://localhost:8000")
    options = parser.parse_args(arguments)

    pages = root / "build/pages"
    shutil.rmtree(pages, ignore_errors=True)
    gather_pages(root, pages)
    _require_all_in_navigation(pages, (root / CONFIG).read_text())
    zensical = [sys.executable, "-m", "zensical"]
    if subprocess.run([*zensical, "build", "--clean", "--strict"], cwd=root).returncode:
        raise SystemExit("The manual does not build. A page under build/pages is a copy: edit its original.")
    if options.serve:
        subprocess.run([*zensical, "serve"], cwd=root, check=True)


if __name__ == "__main__":
    main()
