"""Whisper and Parakeet. A clip's features never depend on the clips beside it."""

from collections import defaultdict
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
    """[clips, frames, bins] filled with zeros, and which frames are real."""
    mels = F.pad(nn.utils.rnn.pad_sequence(clips, batch_first=True), (0, 0, 0, further))
    is_real = torch.arange(mels.shape[1]) < torch.tensor([len(clip) for clip in clips])[:, None]
    return mels, send(is_real, mels.device)


class SoundEncoder(nn.Module):
    tower: Tower

    def items(self, clips: Tensor | None, lengths: Tensor | None) -> list[Tensor]:
        """Each clip's real frames. Whatever pads them is dropped here."""
        if clips is None or not clips.numel():
            return []
        frames = [clips.shape[1]] * len(clips) if lengths is None else lengths.flatten().tolist()
        if len(frames) != len(clips) or not all(0 < count <= clips.shape[1] for count in frames):
            raise ValueError(f"sound_length {frames} does not fit sound_clips of shape {tuple(clips.shape)}")
        typed = clips.to(next(self.parameters()).dtype)
        return [clip[: int(count)] for clip, count in zip(typed, frames, strict=True)]

    def tokens(self, clip: Tensor) -> int:
        return self.tower.sound_tokens(len(clip))


class WhisperEncoder(PackedEncoder, SoundEncoder):
    """Runs on a clip's own length, where transformers' insists on 30 seconds."""

    def __init__(self, layers: Layers, tower: Tower) -> None:
        super().__init__(layers, tower)
        config, width = layers.config, tower.shape.width
        self.conv1, self.conv2 = (
            nn.ParameterDict({"weight": replicated(config, width, inputs, 3), "bias": replicated(config, width)})
            for inputs in (tower.config.num_mel_bins, width)
        )
        self.positions = replicated(config, tower.config.max_source_positions, width).requires_grad_(False)

    def forward(self, clips: list[Tensor]) -> Tensor:
        items: dict[int, list[Tensor]] = {}
        for batch in similar_lengths([len(clip) for clip in clips]):
            mels, is_real = _padded([clips[number] for number in batch])
            hidden = F.gelu(F.conv1d(mels.mT, self.conv1["weight"], self.conv1["bias"], padding=1)) * is_real[:, None]
            hidden = F.gelu(F.conv1d(hidden, self.conv2["weight"], self.conv2["bias"], stride=2, padding=1)).mT
            for number, row in zip(batch, hidden + self.positions[: hidden.shape[1]], strict=True):
                items[number] = [row[: self.tower.sound_features(len(clips[number]))]]
        encoded = self.encode([items[number] for number in range(len(clips))])
        return torch.cat([stack_frames(features, self.tower.merge) for features in encoded])


class ParakeetEncoder(SoundEncoder):
    """transformers' own class, whole on every tensor-parallel rank."""

    def __init__(self, layers: Layers, tower: Tower) -> None:
        super().__init__()
        with no_init_weights():
            self.tower, self.model = (
                tower,
                tower.model_class._from_config(tower.config, dtype=layers.config.params_dtype),
            )

    def train(self, mode: bool = True) -> Self:
        """BatchNorm keeps its stored statistics: a batch's would depend on padding, packing and the layout."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm1d):
                module.eval()
        return self

    def forward(self, clips: list[Tensor]) -> Tensor:
        # A clip that fills its last feature gets one more, which is all padding and averages over the padded length.
        groups, features = defaultdict(list), dict[int, Tensor]()
        for number, clip in enumerate(clips):
            groups[0 if len(clip) % self.tower.config.subsampling_factor else len(clip)].append(number)
        for group in groups.values():
            for places in similar_lengths([len(clips[number]) for number in group]):
                batch = [group[place] for place in places]
                mels, is_real = _padded([clips[number] for number in batch], further=1)
                features |= zip(batch, self.model(mels, is_real).last_hidden_state, strict=True)
        real = (features[n][: self.tower.sound_features(len(clip))] for n, clip in enumerate(clips))
        return torch.cat([stack_frames(rows, self.tower.merge) for rows in real])
