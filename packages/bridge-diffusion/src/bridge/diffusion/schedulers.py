"""The diffusers schedulers for flow matching. A pipeline's files cannot make Bridge load any other class."""

from typing import Any

from bridge.diffusion.config import SampleConfig
from bridge.errors import ModelError

_CLASSES = {"unipc": "UniPCMultistepScheduler", "euler": "FlowMatchEulerDiscreteScheduler"}


def scheduler_named(name: str, shift: float) -> dict[str, Any]:
    """The config of the scheduler `unipc` or `euler`, with this timestep shift."""
    if name == "unipc":
        settings = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": shift}
    else:
        settings = {"shift": shift}
    return {"_class_name": _CLASSES[name], **settings}


def make_scheduler(stored: dict[str, Any], options: SampleConfig) -> Any:
    """Builds the scheduler that the pipeline has `stored`, unless `options` name another one or another shift."""
    import diffusers

    stored_name = next((name for name, kind in _CLASSES.items() if kind == stored.get("_class_name")), None)
    name = options.scheduler or stored_name
    if name is None:
        raise ModelError(
            f"The model's scheduler is {stored.get('_class_name')}, which Bridge does not use. Choose unipc or euler, "
            "with sample.scheduler in a config or scheduler=NAME in `bridge generate`."
        )
    settings = stored if name == stored_name else {}
    if name != stored_name or options.shift:
        shift = options.shift or stored.get("flow_shift") or stored.get("shift") or 1.0
        settings = settings | scheduler_named(name, shift) | {"use_dynamic_shifting": False}
    return getattr(diffusers, _CLASSES[name]).from_config(settings)
