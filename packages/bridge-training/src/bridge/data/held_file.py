"""Reading parts of a file in the cache."""

import os
import weakref
from pathlib import Path


class HeldFile:
    """Stays readable while anything refers to it, even if another process replaces its path."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, start: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, start)
