"""A progress bar that shows only on a terminal."""

import os
import sys
from collections.abc import Iterable

from rich.console import Console
from rich.progress import track


def with_progress[T](items: Iterable[T], label: str, total: int) -> Iterable[T]:
    is_shown = sys.stderr.isatty() and os.environ.get("RANK", "0") == "0"
    return track(items, label, total, console=Console(stderr=True), transient=True) if is_shown else items
