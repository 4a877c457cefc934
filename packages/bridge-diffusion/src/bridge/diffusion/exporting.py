"""Writes a checkpoint as a whole diffusers pipeline, a tensor at a time."""

import json
import shutil
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bridge.assembly.adapters import AdapterPlan
from bridge.assembly.exporting import Trained, trained_tensors
from bridge.diffusion.components import DIFFUSERS_STEM, INDEX_FILE, Component
from bridge.diffusion.config import SampleConfig
from bridge.diffusion.experts import NoiseExpert
from bridge.diffusion.sampling import ClipSampler
from bridge.diffusion.source import Defaults, PipelineSource
from bridge.nn.weights import write_shards
from bridge.training.config import Precision


def _write_config(path: Path, class_name: str, settings: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    origin = {"_class_name": class_name, "_diffusers_version": version("diffusers")}
    path.write_text(json.dumps(origin | settings, indent=2))


def write_assets(source: PipelineSource, usual: SampleConfig, folder: Path) -> None:
    """Writes the small files that stay the same throughout a run. `usual` is the commonest size in its data."""
    for expert in source.experts:
        _write_config(folder / expert.folder / "config.json", source.family.transformer_class, source.family.settings)
    Defaults(text_length=source.text_length, sample=usual).write(folder)
    for encoder in source.encoders:
        encoder.preprocessor.save_pretrained(folder / encoder.preprocessor_folder)


def write_settings(source: PipelineSource, chosen: SampleConfig, precision: Precision, folder: Path) -> None:
    """Adds the scheduler, the sampling defaults and `model_index.json` to a copy of the assets.

    These are not assets themselves, since they may change whenever the run resumes.
    """
    usual = Defaults.read(Component(str(folder))).sample
    sampler = ClipSampler.of(source, chosen, usual)
    family = source.family
    scheduler = sampler.scheduler
    scheduler.save_config(folder / "scheduler")
    Defaults(text_length=source.text_length, precision=precision, sample=sampler.options).write(folder)
    parts: dict[str, Any] = {
        **{expert.folder: ["diffusers", family.transformer_class] for expert in source.experts},
        "vae": ["diffusers", source.autoencoder.class_name],
        "scheduler": ["diffusers", type(scheduler).__name__],
        "text_encoder": [None, None],
        "tokenizer": [None, None],
    }
    for encoder in source.encoders:
        parts[encoder.preprocessor_folder] = ["transformers", type(encoder.preprocessor).__name__]
        parts[encoder.model_folder] = ["transformers", encoder.class_name]
    options = {key: value for key, value in source.index.items() if isinstance(value, bool | int | float)}
    pipeline_class = source.index.get("_class_name", family.pipeline_class)
    _write_config(folder / INDEX_FILE, pipeline_class, options | parts)


def _frozen_parts(source: PipelineSource) -> Iterable[tuple[str, Component]]:
    yield "vae", source.autoencoder.component
    for encoder in source.encoders:
        yield encoder.model_folder, encoder.model


def _expert_tensors(
    checkpoint: Trained, source: PipelineSource, expert: NoiseExpert, plan: AdapterPlan | None, dtype: torch.dtype
) -> Iterable[tuple[str, Tensor]]:
    """An expert's tensors, one at a time. What the run did not train comes from the source."""
    family = source.family

    def from_source(name: str) -> Tensor:
        return source.weights(expert).tensor(name.removeprefix(expert.prefix))

    read = trained_tensors(checkpoint, from_source, plan)
    return ((name, read(expert.prefix + name).to(family.dtype_for(name, dtype))) for name in sorted(family.shapes))


def export_pipeline(
    checkpoint: Trained, source: PipelineSource, plan: AdapterPlan | None, dtype: torch.dtype, folder: Path, link: bool
) -> None:
    """Adds the weights to a copy of the assets. With `link` the frozen parts are symbolic links, not copies."""
    read_from_source = [expert for expert in source.experts if plan or expert not in source.trained_experts]
    source.check_weights(read_from_source)
    for expert in source.experts:
        tensors = _expert_tensors(checkpoint, source, expert, plan, dtype)
        write_shards(tensors, folder / expert.folder, DIFFUSERS_STEM)
    for name, component in _frozen_parts(source):
        (folder / name).mkdir()
        for file in component.model_files:
            if link:
                (folder / name / file.name).symlink_to(file.resolve())
            else:
                shutil.copyfile(file, folder / name / file.name)
