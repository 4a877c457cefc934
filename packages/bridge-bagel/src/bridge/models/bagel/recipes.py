"""The BAGEL recipes. Each first line is what `bridge recipes` shows."""

from bridge.errors import UserError
from bridge.models.bagel.config import BagelConfig, BagelModelConfig, BagelTrainConfig
from bridge.training.config import ModelConfig, OptimizerConfig
from bridge.training.overrides import override


def bagel() -> BagelConfig:
    """Train BAGEL to draw, edit and describe images."""
    return BagelConfig(
        model=BagelModelConfig(source="ByteDance-Seed/BAGEL-7B-MoT", recompute=True),
        train=BagelTrainConfig(epochs=1, batch_size=8, micro_batch_tokens=36864),
        optimizer=OptimizerConfig(lr=2e-5, betas=(0.9, 0.95), eps=1e-15),
    )


def bagel_tiny() -> BagelConfig:
    """bagel on a toy model and generated pictures: offline, in seconds."""
    from bridge.models.bagel.tiny import tiny_files

    folder = tiny_files()
    groups = [
        {"path": folder / "captions.parquet", "weight": 1, "mandatory": True},
        {"path": folder / "edits.parquet", "weight": 1},
        {"path": folder / "conversations.jsonl", "weight": 1, "mandatory": True},
    ]
    changes = {
        "output": "runs/bagel-tiny",
        "model": {"source": folder / "model", "recompute": False},
        "data": {"train": groups, "latent_sides": [8, 16], "vit_sides": [8, 16], "edit_vit_sides": [8, 12]},
        "packing.expected_tokens": 256,
        "train": {"steps": 10, "epochs": None, "batch_size": 2},
        "optimizer": {"lr": 3e-3, "eps": 1e-8},
    }
    return override(bagel(), changes)


def recognise(model: ModelConfig) -> BagelConfig | None:
    """The config for a folder or a Hub model that has an `llm_config.json`. None for any other model."""
    from bridge.diffusion.components import Component

    try:
        is_bagel = Component(str(model.source), revision=model.revision).file("llm_config.json")
    except UserError:
        return None
    if not is_bagel:
        return None
    return BagelConfig(model=BagelModelConfig(source=model.source, revision=model.revision))
