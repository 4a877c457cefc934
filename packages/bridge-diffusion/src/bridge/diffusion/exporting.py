"""Writes a checkpoint as a whole diffusers pipeline, a tensor at a time."""

import json
import shutil
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from bridge.assembly.adapters import AdapterPlan
from bridge.assembly.exporting import Trained, trained_tensors
from bridge.diffusion.components import DIFFUSERS_STEM, INDEX_FILE, Component
from bridge.diffusion.config import SampleConfig
from bridge.diffusion.sampling import Sampler
from bridge.diffusion.source import Defaults, PipelineSource
from bridge.nn.weights import write_shards
from bridge.training.config import Precision


def _write_config(path: Path, class_name: str, settings: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    origin = {"_class_name": class_name, "_diffusers_version": version("diffusers")}
    path.write_text(json.dumps(origin | settings, indent=2))


def write_assets(source: PipelineSource, usual: SampleConfig, folder: Path) -> None:
    """What stays the same throughout a run. `usual` is the size that its data has most of."""
    _write_config(folder / "transformer" / "config.json", source.family.transformer_class, source.family.settings)
    Defaults(text_length=source.text_length, sample=usual).write(folder)
    for text in filter(None, (source.t5, source.clip)):
        text.tokenizer.save_pretrained(folder / f"tokenizer{text.suffix}")


def write_settings(source: PipelineSource, chosen: SampleConfig, precision: Precision, folder: Path) -> None:
    """Completes a copy of the assets with how to sample, which may change whenever the run resumes."""
    sampler = Sampler.of(source, chosen.over(Defaults.read(Component(str(folder))).sample))
    family, scheduler = source.family, sampler.scheduler
    scheduler.save_config(folder / "scheduler")
    Defaults(text_length=source.text_length, precision=precision, sample=sampler.options).write(folder)
    parts: dict[str, Any] = {
        "transformer": ["diffusers", family.transformer_class],
        "vae": ["diffusers", source.autoencoder.class_name],
        "scheduler": ["diffusers", type(scheduler).__name__],
        "text_encoder": [None, None],
        "tokenizer": [None, None],
    }
    for text in filter(None, (source.t5, source.clip)):
        parts[f"tokenizer{text.suffix}"] = ["transformers", type(text.tokenizer).__name__]
        parts[f"text_encoder{text.suffix}"] = ["transformers", text.class_name]
    _write_config(folder / INDEX_FILE, family.pipeline_class, parts)


def _frozen_parts(source: PipelineSource) -> Iterable[tuple[str, Component]]:
    yield "vae", source.autoencoder.component
    yield from ((f"text_encoder{text.suffix}", text.model) for text in (source.t5, source.clip) if text)


def export_pipeline(
    checkpoint: Trained, source: PipelineSource, plan: AdapterPlan | None, dtype: torch.dtype, folder: Path, link: bool
) -> None:
    """Adds the weights to a copy of the assets. With `link` the frozen parts are symbolic links, not copies."""
    family = source.family
    tensor = trained_tensors(checkpoint, lambda name: source.transformer.weights.tensor(name), plan)
    tensors = ((name, tensor(name).to(family.dtype_for(name, dtype))) for name in sorted(family.shapes))
    write_shards(tensors, folder / "transformer", DIFFUSERS_STEM)
    for name, component in _frozen_parts(source):
        (folder / name).mkdir()
        for file in component.model_files:
            if link:
                (folder / name / file.name).symlink_to(file.resolve())
            else:
                shutil.copyfile(file, folder / name / file.name)
