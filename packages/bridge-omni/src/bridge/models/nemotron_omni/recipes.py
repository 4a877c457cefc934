"""The `omni` recipe, and the tiny ones, which share their toys. Each first line is what `bridge recipes` shows."""

from bridge.errors import ModelError
from bridge.models.nemotron_omni.config import MediaConfig, OmniConfig, VlmConfig
from bridge.models.vlm.recipes import MEDIA_DEFAULTS, vlm
from bridge.settings import cache_folder
from bridge.training.overrides import override


def omni() -> OmniConfig:
    """Train on text, images, video and sound: Nemotron Omni, or a decoder joined to Hub towers."""
    return override(OmniConfig(), MEDIA_DEFAULTS)


def _tiny[C: MediaConfig](config: C, model: str, rows: str, freeze: list[str]) -> C:
    from bridge.models.nemotron_omni.tiny import tiny_files

    # Version 0.1.0 wrote another toy. Its runs resume only on that one, so it stays in use where it exists.
    earlier_toys = cache_folder() / "tiny-omni-1"
    folder = earlier_toys if earlier_toys.exists() else tiny_files()
    changes = {
        "output": f"runs/{config.task}-tiny",
        "model": {"source": folder / model, "freeze": freeze},
        "data.train": folder / rows,
        "train": {"steps": 10, "epochs": None, "batch_size": 8},
        "optimizer.lr": 1e-3,
    }
    return override(config, changes)


def omni_tiny() -> OmniConfig:
    """omni on a toy Nemotron Omni and generated media: offline, in seconds."""
    from bridge.models.nemotron_omni.tiny import has_nemotron

    if not has_nemotron():
        raise ModelError("This version of transformers lacks Nemotron Omni. Upgrade it: 5.27 has the model.")
    return _tiny(omni(), "nemotron", "mixed.jsonl", freeze=[])


def vlm_tiny() -> VlmConfig:
    """vlm on a toy LLaVA and generated pictures: offline, in seconds."""
    return _tiny(vlm(), "llava", "pictures.jsonl", freeze=["vision"])
