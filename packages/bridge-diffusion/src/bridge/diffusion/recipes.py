"""The diffusion recipes. Each first line is what `bridge recipes` shows."""

from bridge.diffusion.config import DiffusionConfig, DiffusionTrainConfig, FlowConfig
from bridge.errors import ModelError
from bridge.training.config import ModelConfig, OptimizerConfig
from bridge.training.overrides import override


def wan() -> DiffusionConfig:
    """Train Wan 2.1 or 2.2, from text or a picture to video, on shards from `bridge prepare`."""
    return DiffusionConfig(
        task="wan",
        train=DiffusionTrainConfig(epochs=1, batch_size=4),
        optimizer=OptimizerConfig(lr=2e-5),
        flow=FlowConfig(preset="pretrain", caption_dropout=0.1),
    )


def flux() -> DiffusionConfig:
    """Train FLUX.1, Kontext or FLUX.2 on shards from `bridge prepare`."""
    return DiffusionConfig(
        task="flux",
        train=DiffusionTrainConfig(epochs=1, batch_size=4),
        optimizer=OptimizerConfig(lr=2e-5),
        flow=FlowConfig(preset="flux"),
    )


def diffusion() -> DiffusionConfig:
    """Train Qwen-Image, or any other diffusion model that Bridge knows, on shards from `bridge prepare`."""
    return DiffusionConfig(
        task="diffusion",
        train=DiffusionTrainConfig(epochs=1, batch_size=4),
        optimizer=OptimizerConfig(lr=2e-5),
    )


def _tiny(config: DiffusionConfig, toy: str) -> DiffusionConfig:
    from bridge.diffusion.tiny import tiny_files

    folder = tiny_files(toy)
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
    return _tiny(wan(), "wan")


def flux_tiny() -> DiffusionConfig:
    """flux on a toy model and generated images: offline, in seconds."""
    return _tiny(flux(), "flux")


def diffusion_tiny() -> DiffusionConfig:
    """diffusion on a toy Qwen-Image and generated images: offline, in seconds."""
    return _tiny(diffusion(), "qwen-image")


def recognise(model: ModelConfig) -> DiffusionConfig | None:
    """The recipe for a diffusers pipeline, in a folder or on the Hub, or for a transformer in a single file."""
    from bridge.diffusion.components import INDEX_FILE, Component
    from bridge.diffusion.single_file import holds_transformer, is_single_file

    source = str(model.source)
    try:
        if is_single_file(source):
            return override(diffusion(), {"model.source": source}) if holds_transformer(source) else None
        pipeline = str(Component(source, revision=model.revision).json(INDEX_FILE).get("_class_name"))
    except ModelError:
        return None
    if pipeline.startswith("Wan"):
        recipe = wan()
    elif pipeline.startswith("Flux"):
        recipe = flux()
    else:
        recipe = diffusion()
    return override(recipe, {"model.source": model.source, "model.revision": model.revision})
