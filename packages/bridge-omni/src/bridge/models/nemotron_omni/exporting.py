"""Writes the trained model: Nemotron Omni as transformers stores it, and a composed one as a folder per part."""

import copy
import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from bridge.models.language.exporting import Trained, export_wrapped, mapped_tensors, merger
from bridge.models.language.source import GENERATION_FILE
from bridge.models.nemotron_omni.names import PREFIXES, TrainedPart, nemotron_names
from bridge.models.nemotron_omni.recognising import COMPOSITION_FILE, FORMAT
from bridge.models.nemotron_omni.sources import PROJECTORS_FILE, NemotronSource, OmniSource, folder_of
from bridge.nn.weights import METADATA, StoredWeights, write_shards
from bridge.training.versioned import write_versioned

_LANGUAGE = PREFIXES["language"]
_INNER_CONFIGS = ("text_config", "vision_config", "audio_config")


def save_towers(source: OmniSource, folder: Path) -> None:
    """All of a composed model but its decoder and its weights."""
    for sense, tower in source.towers.items():
        config = copy.deepcopy(tower.config)
        config.architectures = [tower.model_class.__name__]
        config.save_pretrained(folder / folder_of(sense))
        tower.processor.save_pretrained(folder / folder_of(sense))
    sizes = {str(sense): {"merge": t.merge, "projector_width": t.projector_width} for sense, t in source.towers.items()}
    write_versioned(folder / COMPOSITION_FILE, FORMAT, sizes)


class _Current:
    """Each tensor as trained, or else as in the source with its adapter folded in."""

    def __init__(self, checkpoint: Trained, source: StoredWeights, scale: float, dtype: torch.dtype) -> None:
        self._checkpoint, self._trained, self._source = checkpoint, checkpoint.weights, source
        self._merge, self._dtype = merger(checkpoint, scale), dtype

    def __getitem__(self, name: str) -> Tensor:
        is_trained = name in self._trained
        tensor = self._checkpoint.weight(name) if is_trained else self._merge(name, self._source.tensor(name))
        return tensor.to(self._dtype) if tensor.is_floating_point() else tensor


def _decoder_tensors(
    checkpoint: Trained, source: OmniSource, is_whole: bool, scale: float, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    base = None if is_whole else source.decoder
    return mapped_tensors(TrainedPart(checkpoint, _LANGUAGE), source.decoder, base, scale, dtype)


def _record_dtype(folder: Path, dtype: torch.dtype) -> None:
    config = json.loads((folder / "config.json").read_bytes())
    for part in (config, *(value for key, value in config.items() if key in _INNER_CONFIGS and value)):
        part["dtype"] = str(dtype).removeprefix("torch.")
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True))


def export_nemotron(
    checkpoint: Trained, source: NemotronSource, is_whole: bool, scale: float, dtype: torch.dtype, folder: Path
) -> None:
    """`is_whole` says that the checkpoint has every weight of the decoder."""
    current = _Current(checkpoint, source.weights, scale, dtype)

    def stored_form(name: str) -> Tensor:
        first, *others = (current[part] for part in nemotron_names(name))
        return torch.cat([first, *others]) if others else first

    others = sorted(n for n in source.whole.weights.shapes if not n.startswith(_LANGUAGE) or ".mtp." in n)
    decoder = ((_LANGUAGE + name, t) for name, t in _decoder_tensors(checkpoint, source, is_whole, scale, dtype))
    write_shards(chain(decoder, ((name, stored_form(name)) for name in others)), folder)
    _record_dtype(folder, dtype)


def export_composed(
    checkpoint: Trained, source: OmniSource, is_whole: bool, scale: float, dtype: torch.dtype, folder: Path
) -> None:
    language = folder / folder_of("language")
    if source.decoder.family:
        write_shards(_decoder_tensors(checkpoint, source, is_whole, scale, dtype), language)
    else:
        settings, model = (language / GENERATION_FILE).read_bytes(), source.decoder.load_in_transformers(torch.float32)
        export_wrapped(TrainedPart(checkpoint, _LANGUAGE), model, scale, dtype, language)
        (language / GENERATION_FILE).write_bytes(settings)
    _record_dtype(language, dtype)
    for sense, tower in source.towers.items():
        current = _Current(TrainedPart(checkpoint, PREFIXES[sense]), tower.weights, scale, dtype)
        write_shards(((name, current[name]) for name in sorted(tower.weights.shapes)), folder / folder_of(sense))
        _record_dtype(folder / folder_of(sense), dtype)
    prefixes = PREFIXES["vision_projector"], PREFIXES["audio_projector"]
    projectors = {name: checkpoint.weight(name).to(dtype) for name in checkpoint.weights if name.startswith(prefixes)}
    save_file(projectors, folder / PROJECTORS_FILE, METADATA)
