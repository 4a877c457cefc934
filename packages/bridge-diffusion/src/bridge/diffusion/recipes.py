"""The diffusion recipes. Each first line is what `bridge recipes` shows."""

from bridge.diffusion.config import DiffusionConfig, DiffusionTrainConfig, FlowConfig
from bridge.errors import ModelError
from bridge.training.config import ModelConfig, OptimizerConfig
from bridge.training.overrides import override


def wan() -> DiffusionConfig:
    """Train Wan 2.1, text to video, on shards from `bridge prepare`."""
    return DiffusionConfig(
        task="wan",
        train=DiffusionTrainConfig(epochs=1, batch_size=4),
        optimizer=OptimizerConfig(lr=2e-5),
        flow=FlowConfig(preset="pretrain", caption_dropout=0.1),
    )


def flux() -> DiffusionConfig:
    """Train FLUX.1, text to image, on shards from `bridge prepare`."""
    return DiffusionConfig(
        task="flux",
        train=DiffusionTrainConfig(epochs=1, batch_size=4),
        optimizer=OptimizerConfig(lr=2e-5),
        flow=FlowConfig(preset="flux"),
    )


def _tiny(config: DiffusionConfig) -> DiffusionConfig:
    from bridge.diffusion.tiny import tiny_files

    folder = tiny_files(config.task)
    changes = {
        "output": f"runs/{config.task}-tiny",
        "model.source": folder / "model",
        "data.train": folder / "shards",
        "train": {"steps": 10, "epochs": None},
        "optimizer.lr": 1e-3,
        "flow.caption_dropout": 0.25,
    }
    return override(config, changes)


def wan_tiny() -> DiffusionConfig:
    """wan on a toy model and generated clips: offline, in seconds."""
    return _tiny(wan())


def flux_tiny() -> DiffusionConfig:
    """flux on a toy model and generated images: offline, in seconds."""
    return _tiny(flux())


def recognise(model: ModelConfig) -> DiffusionConfig | None:
    """The recipe for a folder or a Hub model that holds one of the two pipelines."""
    from bridge.diffusion.components import INDEX_FILE, Component

    try:
        pipeline = Component(str(model.source), revision=model.revision).json(INDEX_FILE).get("_class_name")
    except ModelError:
        return None
    recipe = {"WanPipeline": wan, "FluxPipeline": flux}.get(str(pipeline))
    return override(recipe(), {"model.source": model.source, "model.revision": model.revision}) if recipe else None
