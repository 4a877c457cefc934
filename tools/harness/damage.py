"""What disks, networks and interrupted copies do to a file. Each changes it in place."""

from pathlib import Path
from random import Random

_PAGE = 4096


def _overwrite(path: Path, start: int, content: bytes) -> None:
    with path.open("r+b") as file:
        file.seek(start)
        file.write(content)


def flip_bit_at(path: Path, place: int, bit: int = 0) -> None:
    _overwrite(path, place, bytes([path.read_bytes()[place] ^ 1 << bit]))


def flip_bit(path: Path, generator: Random) -> None:
    flip_bit_at(path, generator.randrange(path.stat().st_size), generator.randrange(8))


def zero_page(path: Path, generator: Random) -> None:
    size = path.stat().st_size
    start = generator.randrange(0, size, _PAGE)
    _overwrite(path, start, bytes(min(_PAGE, size - start)))


def scramble(path: Path, generator: Random) -> None:
    size = path.stat().st_size
    start = generator.randrange(size)
    _overwrite(path, start, generator.randbytes(min(16, size - start)))


def cut_short(path: Path, generator: Random) -> None:
    with path.open("r+b") as file:
        file.truncate(generator.randrange(path.stat().st_size))


def delete(path: Path, generator: Random) -> None:
    path.unlink()


HARMS = (flip_bit, flip_bit, zero_page, scramble, cut_short, delete)
