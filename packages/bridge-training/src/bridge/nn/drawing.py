"""Draws each row's next token, with randomness that follows from the row's seed and not from its batch."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK = 256


def draw_tokens(logits: Tensor, temperature: float, seeds: Sequence[Sequence[int]]) -> Tensor:
    """From [rows, vocabulary]. A temperature of 0 takes the likeliest token.

    The largest logit plus Gumbel noise is a draw that rounding almost never changes, where a cumulative sum shifts with
    every layout. Drawing a block of tokens first, and then one within it, needs a hundredth of the noise.
    """
    if temperature == 0 or not len(logits):
        return logits.argmax(-1)
    blocks = math.ceil(logits.shape[1] / _BLOCK)
    noise = np.stack([np.random.default_rng(seed).gumbel(size=blocks + _BLOCK) for seed in seeds])
    block_noise, token_noise = torch.from_numpy(noise).to(logits).split([blocks, _BLOCK], dim=1)

    padded = F.pad(logits / temperature, (0, blocks * _BLOCK - logits.shape[1]), value=-math.inf)
    by_block = padded.unflatten(1, (blocks, _BLOCK))
    block = (by_block.logsumexp(-1) + block_noise).argmax(-1)
    candidates = by_block[torch.arange(len(logits), device=logits.device), block]
    return block * _BLOCK + (candidates + token_noise).argmax(-1)
