"""The three steps of a layer in which a token sees others. A pack says how they are taken."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from bridge.nn import state_space
from bridge.nn.attention import attend
from bridge.nn.segments import Segments, send


class TokenMixing:
    """Each segment sees itself alone. `layer` tells the callers apart, for the subclasses that keep a cache."""

    keeps_cache: ClassVar[bool] = False

    def attend(
        self, layer: Hashable, query: Tensor, key: Tensor, value: Tensor, segments: Segments, window: int | None
    ) -> Tensor:
        return attend(query, key, value, segments, window=window)

    def convolve(self, layer: Hashable, x: Tensor, segments: Segments, weight: Tensor, bias: Tensor | None) -> Tensor:
        return state_space.causal_convolution(x, segments.positions, weight, bias)

    def scan(self, layer: Hashable, x: Tensor, log_decay: Tensor, b: Tensor, c: Tensor, segments: Segments) -> Tensor:
        return state_space.scan(x, log_decay, b, c, segments.ids)

    def to(self, device: torch.device) -> Self:
        return self


@dataclass(frozen=True)
class SharedPrompts(TokenMixing):
    """Some segments continue another, so a prompt with several replies is computed once. For attention alone."""

    key_places: Tensor
    """For each segment in turn: the tokens of its prompt, and then its own."""
    key_segments: Segments

    @classmethod
    def of(cls, segments: Segments, prompts: dict[int, int]) -> Self:
        """`prompts` gives, by segment, the one that it continues."""
        places = torch.arange(len(segments.ids)).split(segments.lengths)
        seen = [
            torch.cat([places[prompts[number]], own]) if number in prompts else own for number, own in enumerate(places)
        ]
        return cls(torch.cat(seen), Segments.of([len(keys) for keys in seen]))

    def attend(
        self, layer: Hashable, query: Tensor, key: Tensor, value: Tensor, segments: Segments, window: int | None
    ) -> Tensor:
        seen_keys = key.index_select(0, self.key_places)
        seen_values = value.index_select(0, self.key_places)
        return attend(query, seen_keys, seen_values, segments, window=window, key_segments=self.key_segments)

    def to(self, device: torch.device) -> Self:
        return type(self)(send(self.key_places, device), self.key_segments.to(device))
