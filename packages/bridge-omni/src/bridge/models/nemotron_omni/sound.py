"""The audio towers, Whisper and Parakeet. A clip's features never depend on the clips beside it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from bridge.models.nemotron_omni.geometry import stack_frames
from bridge.models.nemotron_omni.layers import PackedEncoder
from bridge.models.nemotron_omni.towers import Tower
from bridge.nn.layers import Layers, replicated
from bridge.nn.segments import send, similar_lengths


def _padded(clips: list[Tensor], further: int = 0) -> tuple[Tensor, Tensor]:
    """Stacks clips as [clips, frames, bins], with `further` empty frames after the longest, and says which are real."""
    stacked = nn.utils.rnn.pad_sequence(clips, batch_first=True)
    mels = F.pad(stacked, (0, 0, 0, further))
    lengths = torch.tensor([len(clip) for clip in clips])
    is_real = torch.arange(mels.shape[1]) < lengths[:, None]
    return mels, send(is_real, mels.device)


class SoundEncoder(nn.Module):
    """The base of the audio towers. Called with clips, one gives the features of all their tokens, in order."""

    tower: Tower

    def items(self, clips: Tensor | None, lengths: Tensor | None) -> list[Tensor]:
        """Splits a batch's `sound_clips` into each clip's real frames."""
        if clips is None or not clips.numel():
            return []
        frames = [clips.shape[1]] * len(clips) if lengths is None else lengths.flatten().tolist()
        if len(frames) != len(clips) or not all(0 < count <= clips.shape[1] for count in frames):
            raise ValueError(f"sound_length {frames} does not fit sound_clips of shape {tuple(clips.shape)}")
        typed = clips.to(next(self.parameters()).dtype)
        return [clip[: int(count)] for clip, count in zip(typed, frames, strict=True)]

    def tokens(self, clip: Tensor) -> int:
        return self.tower.sound_tokens(len(clip))


def _convolution(layers: Layers, inputs: int, outputs: int) -> nn.ParameterDict:
    weight = replicated(layers.config, outputs, inputs, 3)
    bias = replicated(layers.config, outputs)
    return nn.ParameterDict({"weight": weight, "bias": bias})


class WhisperEncoder(PackedEncoder, SoundEncoder):
    """Whisper's encoder. It runs on a clip's own length, where transformers' insists on 30 seconds."""

    def __init__(self, layers: Layers, tower: Tower) -> None:
        super().__init__(layers, tower)
        width = tower.shape.width
        self.conv1 = _convolution(layers, tower.config.num_mel_bins, width)
        self.conv2 = _convolution(layers, width, width)
        self.positions = replicated(layers.config, tower.config.max_source_positions, width).requires_grad_(False)

    def forward(self, clips: list[Tensor]) -> Tensor:
        items: dict[int, list[Tensor]] = {}
        for batch in similar_lengths([len(clip) for clip in clips]):
            mels, is_real = _padded([clips[number] for number in batch])
            hidden = F.gelu(F.conv1d(mels.mT, self.conv1["weight"], self.conv1["bias"], padding=1))
            hidden = hidden * is_real[:, None]  # the next convolution must see zeros past a clip's end
            hidden = F.gelu(F.conv1d(hidden, self.conv2["weight"], self.conv2["bias"], stride=2, padding=1)).mT
            hidden = hidden + self.positions[: hidden.shape[1]]
            for number, row in zip(batch, hidden, strict=True):
                items[number] = [row[: self.tower.sound_features(len(clips[number]))]]
        encoded = self.encode([items[number] for number in range(len(clips))])
        return torch.cat([stack_frames(features, self.tower.merge) for features in encoded])


class ParakeetEncoder(SoundEncoder):
    """Parakeet's encoder in transformers' own class, whole on every tensor-parallel rank."""

    def __init__(self, layers: Layers, tower: Tower) -> None:
        super().__init__()
        self.tower = tower
        with no_init_weights():
            self.model = tower.model_class._from_config(tower.config, dtype=layers.config.params_dtype)

    def train(self, mode: bool = True) -> Self:
        """BatchNorm keeps its stored statistics: a batch's would depend on padding, packing and the layout."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm1d):
                module.eval()
        return self

    def _batches(self, clips: list[Tensor]) -> Iterator[list[int]]:
        """The numbers of the clips that may be padded to one length."""
        # A clip that fills its last feature gets one more, which is all padding and averages over the padded length.
        # So such a clip goes only with others of its own length.
        groups: dict[int | None, list[int]] = defaultdict(list)
        for number, clip in enumerate(clips):
            fills_last_feature = len(clip) % self.tower.config.subsampling_factor == 0
            groups[len(clip) if fills_last_feature else None].append(number)
        for group in groups.values():
            for places in similar_lengths([len(clips[number]) for number in group]):
                yield [group[place] for place in places]

    def forward(self, clips: list[Tensor]) -> Tensor:
        features: dict[int, Tensor] = {}
        for batch in self._batches(clips):
            mels, is_real = _padded([clips[number] for number in batch], further=1)
            features.update(zip(batch, self.model(mels, is_real).last_hidden_state, strict=True))
        tokens = []
        for number, clip in enumerate(clips):
            real = features[number][: self.tower.sound_features(len(clip))]
            tokens.append(stack_frames(real, self.tower.merge))
        return torch.cat(tokens)
