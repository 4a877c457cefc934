"""Random draws that follow from a name or a place in the run, and so not from the layout or from a resumption."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def generator_for(*key: object) -> torch.Generator:
    """A CPU generator for a key such as (seed, "noise", position). Checkpoints rely on this mapping."""
    digest = hashlib.sha256("/".join(map(str, key)).encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:7]))


def chance(probability: float, generator: torch.Generator) -> bool:
    """Always draws once, so that later draws do not depend on the probability."""
    return bool(torch.rand((), generator=generator) < probability)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For libraries that draw from torch's own CPU generator. It gets its state back afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
