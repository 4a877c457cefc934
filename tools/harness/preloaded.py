"""Imported once by the fork server of `harness.forks`, so that the processes forked from it need not."""

import gc
from importlib import import_module, metadata

from bridge.training.runtime.quiet import silence_libraries
from harness.plugins import remember_entry_points

_MODULES = (
    "bridge.assembly.line",
    "bridge.models.language.decoder",
    "bridge.training.cli",
    "bridge.training.runtime.process",
    "bridge.training.setup",
    "harness.compiling",
    "harness.runs",
    "torch.distributed.run",
    "transformers.models.llama.modeling_llama",
)

gc.disable()  # imports leave little garbage, and looking for it takes a fifth of their time
try:
    remember_entry_points()
    silence_libraries()
    for name in _MODULES:
        import_module(name)
    for task in metadata.entry_points(group="bridge.tasks"):
        task.load()
finally:
    gc.freeze()  # later collections skip what is here, which also keeps its pages shared
    gc.enable()
