"""Writes the trained model: Nemotron Omni as transformers stores it, and a composed one as a folder per part."""

import copy
import json
import shutil
from collections.abc import Callable
from itertools import chain
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from bridge.assembly.adapters import AdapterPlan
from bridge.assembly.exporting import Trained, trained_tensors, write_adapter
from bridge.models.language.config_files import CONFIG_FILE, copy_own_code, write_config
from bridge.models.language.exporting import export_weights
from bridge.models.language.task import describe_decoder
from bridge.models.nemotron_omni.config import OmniModelConfig
from bridge.models.nemotron_omni.names import PREFIXES, TrainedPart, nemotron_names
from bridge.models.nemotron_omni.recognising import COMPOSITION_FILE, FORMAT
from bridge.models.nemotron_omni.sources import COMPOSING_KEYS, PROJECTORS_FILE, NemotronSource, OmniSource, folder_of
from bridge.models.vlm.options import shared_options
from bridge.nn.weights import METADATA, StoredWeights, write_shards
from bridge.training.versioned import write_versioned

BASE_FILE = "base_model.json"
_LANGUAGE = PREFIXES["language"]
_INNER_CONFIGS = ("text_config", "vision_config", "audio_config", "llm_config", "sound_config")
_RELEASED_PROCESSOR = "preprocessor_config.json"


def save_towers(source: OmniSource, folder: Path) -> None:
    """All of a composed model but its decoder and its weights."""
    for sense, tower in source.towers.items():
        config = copy.deepcopy(tower.config)
        config.architectures = [tower.model_class.__name__]
        config.save_pretrained(folder / folder_of(sense))
        tower.processor.save_pretrained(folder / folder_of(sense))
    sizes = {str(sense): {"merge": t.merge, "projector_width": t.projector_width} for sense, t in source.towers.items()}
    write_versioned(folder / COMPOSITION_FILE, FORMAT, sizes)


def _current(
    checkpoint: Trained, source: StoredWeights, plan: AdapterPlan | None, dtype: torch.dtype
) -> Callable[[str], Tensor]:
    trained = trained_tensors(checkpoint, source.tensor, plan)

    def in_dtype(name: str) -> Tensor:
        tensor = trained(name)
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return in_dtype


def _record_dtype(folder: Path, dtype: torch.dtype) -> None:
    config = json.loads((folder / CONFIG_FILE).read_bytes())
    for part in (config, *(value for key, value in config.items() if key in _INNER_CONFIGS and value)):
        for key in ({"dtype", "torch_dtype"} & part.keys()) or {"dtype"}:
            part[key] = str(dtype).removeprefix("torch.")
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2, sort_keys=True))


def save_nemotron(source: NemotronSource, folder: Path) -> None:
    """Its config and processor, for transformers and for the readers of the released form."""
    whole = source.whole
    write_config(whole.config, whole.files, folder)
    source.processor.save_pretrained(folder)
    if whole.file(_RELEASED_PROCESSOR):
        settings = whole.files.json(_RELEASED_PROCESSOR) | shared_options(source.settings.processor_options)
        copy_own_code(settings, whole.files, folder)
        (folder / _RELEASED_PROCESSOR).write_text(json.dumps(settings, indent=2))


def export_nemotron(
    checkpoint: Trained, source: NemotronSource, plan: AdapterPlan | None, seed: int, dtype: torch.dtype, folder: Path
) -> None:
    current = _current(checkpoint, source.weights, plan, dtype)

    def stored_form(name: str) -> Tensor:
        first, *others = (current(part) for part in nemotron_names(name))
        return torch.cat([first, *others]) if others else first

    others = sorted(n for n in source.whole.weights.shapes if not n.startswith(_LANGUAGE) or ".mtp." in n)
    own = describe_decoder(source.decoder, None).exported_tensors(TrainedPart(checkpoint, _LANGUAGE), plan, dtype, seed)
    decoder = ((_LANGUAGE + name, tensor) for name, tensor in own)
    write_shards(chain(decoder, ((name, stored_form(name)) for name in others)), folder)
    _record_dtype(folder, dtype)


def export_composed(
    checkpoint: Trained, source: OmniSource, plan: AdapterPlan | None, seed: int, dtype: torch.dtype, folder: Path
) -> None:
    language = folder / folder_of("language")
    export_weights(
        TrainedPart(checkpoint, _LANGUAGE), describe_decoder(source.decoder, None), plan, dtype, seed, language
    )
    _record_dtype(language, dtype)
    for sense, tower in source.towers.items():
        current = _current(TrainedPart(checkpoint, PREFIXES[sense]), tower.weights, plan, dtype)
        write_shards(((name, current(name)) for name in sorted(tower.weights.shapes)), folder / folder_of(sense))
        _record_dtype(folder / folder_of(sense), dtype)
    prefixes = PREFIXES["vision_projector"], PREFIXES["audio_projector"]
    projectors = {name: checkpoint.weight(name).to(dtype) for name in checkpoint.weights if name.startswith(prefixes)}
    save_file(projectors, folder / PROJECTORS_FILE, METADATA)


def export_composed_adapter(
    checkpoint: Trained, settings: OmniModelConfig, plan: AdapterPlan, assets: Path, folder: Path
) -> None:
    """One adapter over all the parts, with the projectors whole. Beside it are the settings that compose its base."""
    tokenizer_files = shutil.ignore_patterns(CONFIG_FILE)
    shutil.copytree(assets / folder_of("language"), folder, ignore=tokenizer_files, dirs_exist_ok=True)
    write_adapter(checkpoint, plan, folder, str(settings.source))
    base = settings.model_dump(include={"source", "revision", "processor_options", *COMPOSING_KEYS})
    write_versioned(folder / BASE_FILE, FORMAT, {key: value for key, value in base.items() if value})
