"""An earlier path of `bridge.assembly.adapters`."""

from bridge.assembly.adapters import CONFIG_FILE, WEIGHTS_FILE, AdapterPlan, peft_name, plan_adapters

__all__ = ["CONFIG_FILE", "WEIGHTS_FILE", "AdapterPlan", "peft_name", "plan_adapters"]
