"""Where the last step of a short run goes on a CPU, by kind of work. Takes what `bridge train` takes."""

import argparse
import re
import tempfile
from collections import Counter
from typing import Any

from benchmarks.measuring import time_bridge

_REST = "the rest: Python, copies and eager elementwise steps"
_COMPILED = "compiled elementwise steps"
_KINDS = {
    "attention": r"bridge::attention|scaled_dot_product",
    "matrix products": r"aten::(mm|addmm_?|bmm|convolution|convolution_backward)$",
    "optimizer": r"bridge\.optimizer$",
}


def _add_seconds(event: Any, seconds: Counter[str], is_in_graph: bool = False) -> None:
    """Adds an event's time to its kind, with all that it calls. What is left of a compiled graph is its own kernels."""
    for kind, pattern in _KINDS.items():
        if re.search(pattern, event.name) and not event.name.startswith("autograd"):
            seconds[kind] += event.cpu_time_total / 1e6
            return
    is_in_graph = is_in_graph or "CompiledFxGraph" in event.name
    if is_in_graph:
        seconds[_COMPILED] += event.self_cpu_time_total / 1e6
    for child in event.cpu_children:
        _add_seconds(child, seconds, is_in_graph)


def profile(config: Any) -> dict[str, float]:
    """The share of the last step that each kind of work takes."""
    import torch

    from bridge.training.callbacks import Callback

    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])

    class LastStep(Callback):
        def on_step_start(self, state: Any) -> None:
            if state.step + 1 == state.total_steps:
                profiler.start()

    step_seconds = time_bridge(config, [LastStep()]).seconds[-1]
    profiler.stop()
    seconds = Counter[str]()
    for event in profiler.events():
        if event.cpu_parent is None:
            _add_seconds(event, seconds)
    shares = {kind: spent / step_seconds for kind, spent in seconds.most_common()}
    return shares | {_REST: 1 - sum(shares.values())}


def main(arguments: list[str] | None = None) -> None:
    from bridge.training.overrides import parse_overrides
    from bridge.training.recipes import load_config

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("settings", nargs="*", metavar="key=value")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"train.steps": 3, "train.epochs": None} | parse_overrides(options.settings) | {"output": scratch}
        for kind, share in profile(load_config(options.recipe, settings)).items():
            print(f"{share:>6.1%}  {kind}")


if __name__ == "__main__":
    main()
