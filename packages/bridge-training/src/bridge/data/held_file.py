"""Reading parts of a file in the cache."""

import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAX_COPIED_BYTES = 16 << 20


def read_entries(path: Path, kind: np.dtype[Any]) -> NDArray[Any]:
    """A small table is copied, and so is safe from whatever happens to its file. A large one is mapped."""
    if path.stat().st_size <= _MAX_COPIED_BYTES:
        return np.fromfile(path, kind)
    return np.memmap(path, kind, "r").view(np.ndarray)


class HeldFile:
    """Stays readable while anything refers to it, even if another process replaces its path."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, start: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, start)
