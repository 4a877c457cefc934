"""A row as tokens."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bridge.data.attachments import Media


class MediaSpan(NamedTuple):
    media: Media
    start: int
    stop: int


@dataclass
class Sequence:
    tokens: NDArray[np.int32]
    trained: NDArray[np.bool_]
    """Whether each token is predicted from those before it. Never true for the first."""
    remarks: tuple[str, ...] = ()
    """What the user may not expect about it. Counted while indexing, and not stored."""
    media: tuple[MediaSpan, ...] = ()
    """Each item and its tokens, in order."""

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def prompt_length(self) -> int:
        """The tokens before the first that is trained."""
        return int(self.trained.argmax()) if self.trained.any() else len(self)

    def window(self, start: int, stop: int) -> "Sequence":
        trained = self.trained[start:stop].copy()
        trained[:1] = False
        return Sequence(self.tokens[start:stop], trained, self.remarks, self.media)

    def followed_by(self, tokens: NDArray[np.int32], trained: NDArray[np.bool_] | None = None) -> "Sequence":
        """Unless `trained` says otherwise, all the new tokens are trained."""
        trained = np.ones(len(tokens), np.bool_) if trained is None else trained
        return Sequence(
            np.concatenate([self.tokens, tokens]), np.concatenate([self.trained, trained]), media=self.media
        )


def shared_prompt_length(sequences: list[Sequence]) -> int:
    """The first tokens that several sequences have in common, short of the one that predicts a label."""
    if len(sequences) < 2:
        return 0
    limit = max(min(sequence.prompt_length for sequence in sequences) - 1, 0)
    openings = np.stack([sequence.tokens[:limit] for sequence in sequences])
    differs = (openings != openings[0]).any(0)
    return int(differs.argmax()) if differs.any() else limit
