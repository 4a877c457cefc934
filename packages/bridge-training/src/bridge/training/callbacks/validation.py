"""The loss over every validation row, after the first step, the last, and every `train.validate_every`."""

import math

from bridge.errors import NonFiniteError
from bridge.training.callbacks import Callback
from bridge.training.passes import run_pass, take_means
from bridge.training.state import GlobalState


class Validation(Callback):
    def on_step_end(self, state: GlobalState) -> None:
        every = state.cfg.train.validate_every
        if every is None or (state.step % every and state.step not in (1, state.total_steps)):
            return
        # After a signal there may be little time left to save, but the best step depends on every validation.
        may_skip = state.best is None
        if state.stopping and may_skip:
            return
        batches = 0
        for batch in state.task.validation_batches(state.runtime):
            # A rank that could not read its rows says so here.
            state.stopping = state.runtime.any(state.stopping or state.stop_requested)
            if state.stopping and may_skip:
                return
            run_pass(state, batch, training=False)
            batches += 1
        if batches:
            means = take_means(state)
            if not math.isfinite(means["loss"]):
                raise NonFiniteError(
                    f"The validation loss after step {state.step} is {means['loss']}. "
                    f"{state.folder.describe_latest()} Lower optimizer.lr."
                )
            state.metrics |= {f"val_{name}": mean for name, mean in means.items()}
