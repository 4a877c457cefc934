"""Random draws that follow from a row's place in the run, and so not from the layout or from a resumption."""

import hashlib

import torch


def generator_for(*key: object) -> torch.Generator:
    """A CPU generator for a key such as (seed, "noise", position). Checkpoints rely on this mapping."""
    digest = hashlib.sha256("/".join(map(str, key)).encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:7]))


def chance(probability: float, generator: torch.Generator) -> bool:
    """Always draws once, so that later draws do not depend on the probability."""
    return bool(torch.rand((), generator=generator) < probability)
