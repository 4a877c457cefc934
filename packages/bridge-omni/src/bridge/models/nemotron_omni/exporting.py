"""Writes the trained model: Nemotron Omni as transformers stores it, and a composed one as a folder per part."""

import copy
import json
import shutil
from collections.abc import Callable, Iterator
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
    """Writes the configs and processors of a composed model's towers, and the file that says how they are joined."""
    sizes = {}
    for sense, tower in source.towers.items():
        config = copy.deepcopy(tower.config)
        config.architectures = [tower.model_class.__name__]
        config.save_pretrained(folder / folder_of(sense))
        tower.processor.save_pretrained(folder / folder_of(sense))
        sizes[str(sense)] = {"merge": tower.merge, "projector_width": tower.projector_width}
    write_versioned(folder / COMPOSITION_FILE, FORMAT, sizes)


def _tensor_reader(
    checkpoint: Trained, source: StoredWeights, plan: AdapterPlan | None, dtype: torch.dtype
) -> Callable[[str], Tensor]:
    """A function from a name to the tensor to export: trained, merged with its adapter, or else the source's."""
    trained = trained_tensors(checkpoint, source.tensor, plan)

    def in_dtype(name: str) -> Tensor:
        tensor = trained(name)
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return in_dtype


def _record_dtype(folder: Path, dtype: torch.dtype) -> None:
    config = json.loads((folder / CONFIG_FILE).read_bytes())
    inner_configs = [config[key] for key in _INNER_CONFIGS if config.get(key)]
    for part in (config, *inner_configs):
        dtype_keys = {"dtype", "torch_dtype"} & part.keys()
        for key in dtype_keys or {"dtype"}:
            part[key] = str(dtype).removeprefix("torch.")
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2, sort_keys=True))


def save_nemotron(source: NemotronSource, folder: Path) -> None:
    """Writes Nemotron Omni's config and processor, both for transformers and for readers of the released form."""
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
    """Writes Nemotron Omni's weights under the names that its source stores them by."""
    read = _tensor_reader(checkpoint, source.weights, plan, dtype)

    def stored_form(name: str) -> Tensor:
        parts = [read(part) for part in nemotron_names(name)]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def tensors() -> Iterator[tuple[str, Tensor]]:
        decoder = describe_decoder(source.decoder, None)
        for name, tensor in decoder.exported_tensors(TrainedPart(checkpoint, _LANGUAGE), plan, dtype, seed):
            yield _LANGUAGE + name, tensor
        for name in sorted(source.whole.weights.shapes):
            if not name.startswith(_LANGUAGE) or ".mtp." in name:
                yield name, stored_form(name)

    write_shards(tensors(), folder)
    _record_dtype(folder, dtype)


def export_composed(
    checkpoint: Trained, source: OmniSource, plan: AdapterPlan | None, seed: int, dtype: torch.dtype, folder: Path
) -> None:
    """Writes the weights of a composed model: a folder for the decoder and each tower, and a file of projectors."""
    language = folder / folder_of("language")
    decoder = describe_decoder(source.decoder, None)
    export_weights(TrainedPart(checkpoint, _LANGUAGE), decoder, plan, dtype, seed, language)
    _record_dtype(language, dtype)
    for sense, tower in source.towers.items():
        read = _tensor_reader(TrainedPart(checkpoint, PREFIXES[sense]), tower.weights, plan, dtype)
        tensors = ((name, read(name)) for name in sorted(tower.weights.shapes))
        write_shards(tensors, folder / folder_of(sense))
        _record_dtype(folder / folder_of(sense), dtype)
    prefixes = (PREFIXES["vision_projector"], PREFIXES["audio_projector"])
    projectors = {name: checkpoint.weight(name).to(dtype) for name in checkpoint.weights if name.startswith(prefixes)}
    save_file(projectors, folder / PROJECTORS_FILE, METADATA)


def export_composed_adapter(
    checkpoint: Trained, settings: OmniModelConfig, plan: AdapterPlan, assets: Path, folder: Path
) -> None:
    """Writes one adapter over all the parts, with the projectors whole, and the settings that compose its base."""
    without_config = shutil.ignore_patterns(CONFIG_FILE)  # which leaves the tokenizer's files
    shutil.copytree(assets / folder_of("language"), folder, ignore=without_config, dirs_exist_ok=True)
    write_adapter(checkpoint, plan, folder, str(settings.source))
    base = settings.model_dump(include={"source", "revision", "processor_options", *COMPOSING_KEYS})
    write_versioned(folder / BASE_FILE, FORMAT, {key: value for key, value in base.items() if value})
