"""The Energon sample that diffusion data is packed by."""

from dataclasses import dataclass
from typing import Any

from megatron.energon import Sample
from torch import Tensor

_DICT_ORDER = (
    "video", "context_embeddings", "context_mask", "loss_mask", "image_size", "fps", "num_frames", "padding_mask",
    "seq_len_q", "seq_len_q_padded", "seq_len_kv", "seq_len_kv_padded", "pos_ids", "latent_shape", "video_metadata",
)  # fmt: skip


@dataclass
class DiffusionSample(Sample):
    """A clip and its caption, or a pack of them.

    Samples add up and compare by their length, which is `seq_len_q_padded` or else `seq_len_q`, so a
    packer can `sum` and `sorted` them as it would integers.
    """

    video: Tensor
    """Latents: [channels, frames, rows, columns], or [tokens, values] once cut into patches."""
    context_embeddings: Tensor
    """The caption: [rows, width]."""
    context_mask: Tensor | None = None
    """Which of those rows are not zero padding."""
    image_size: Tensor | None = None
    loss_mask: Tensor | None = None
    """Which tokens are trained."""
    fps: Tensor | None = None
    num_frames: Tensor | None = None
    padding_mask: Tensor | None = None
    seq_len_q: Tensor | None = None
    """Each clip's tokens."""
    seq_len_q_padded: Tensor | None = None
    """The same, with the padding that lets ranks divide them."""
    seq_len_kv: Tensor | None = None
    """Each caption's rows."""
    seq_len_kv_padded: Tensor | None = None
    pos_ids: Tensor | None = None
    """Each token's frame, row and column."""
    latent_shape: Tensor | None = None
    """The grid of patches."""
    video_metadata: Any = None
    """A dict, or in a pack a list of them."""

    def to_dict(self) -> dict[str, Any]:
        """The fields by name, without Energon's own. No tensor is copied."""
        return {name: getattr(self, name) for name in _DICT_ORDER}

    def _length(self) -> int:
        length = self.seq_len_q if self.seq_len_q_padded is None else self.seq_len_q_padded
        if length is None:
            raise AttributeError("this sample has no length: set seq_len_q or seq_len_q_padded")
        return int(length.item())

    def __add__(self, other: Any) -> int:
        return self._length() + _length_of(other)

    def __radd__(self, other: Any) -> int:
        return self + other

    def __lt__(self, other: Any) -> bool:
        return self._length() < _length_of(other)


def _length_of(other: Any) -> int:
    if isinstance(other, DiffusionSample):
        return other._length()
    if isinstance(other, int):
        return other
    raise NotImplementedError(f"a DiffusionSample combines with another or with an int, not {type(other).__name__}")
