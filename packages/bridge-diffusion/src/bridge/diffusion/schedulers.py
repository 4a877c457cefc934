"""The diffusers schedulers that follow a flow. No file can name any other class."""

from typing import Any

from bridge.diffusion.config import SampleConfig
from bridge.errors import ModelError

_CLASSES = {"unipc": "UniPCMultistepScheduler", "euler": "FlowMatchEulerDiscreteScheduler"}


def scheduler_named(name: str, shift: float) -> dict[str, Any]:
    unipc = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": shift}
    return {"_class_name": _CLASSES[name], **(unipc if name == "unipc" else {"shift": shift})}


def make_scheduler(stored: dict[str, Any], options: SampleConfig) -> Any:
    """The pipeline's own, unless `options` name another or a shift."""
    import diffusers

    own = next((name for name, kind in _CLASSES.items() if kind == stored.get("_class_name")), None)
    if (name := options.scheduler or own) is None:
        raise ModelError(
            f"The model's scheduler is {stored.get('_class_name')}, which Bridge does not use. Choose unipc or euler, "
            "with sample.scheduler in a config or scheduler=NAME in `bridge generate`."
        )
    if name != own or options.shift:
        chosen = scheduler_named(name, options.shift or stored.get("flow_shift") or stored.get("shift") or 1.0)
        stored = (stored if name == own else {}) | chosen | {"use_dynamic_shifting": False}
    return getattr(diffusers, _CLASSES[name]).from_config(stored)
