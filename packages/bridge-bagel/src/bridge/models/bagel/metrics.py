"""BAGEL's additions to a step's line of `metrics.jsonl`."""

import math
from collections.abc import Callable

from bridge.training.callbacks import Callback
from bridge.training.state import GlobalState


class StreamMetrics(Callback):
    """Logs how many samples were packed and skipped, and drops the losses that a step does not have."""

    reads_weights = False

    def __init__(self, counts_after: Callable[[int], dict[str, int]]) -> None:
        self._counts_after = counts_after

    def on_step_end(self, state: GlobalState) -> None:
        # A step without labels or without noised latents has no mean of that loss.
        for loss in state.task.reported:
            for name in (loss, f"val_{loss}"):
                if math.isnan(state.metrics.get(name, 0)):
                    del state.metrics[name]
        counts = self._counts_after(state.step)
        state.metrics |= {"samples_packed": counts["packed"], "samples_skipped": counts["oversize"] + counts["lost"]}
