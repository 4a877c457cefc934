"""The validation rows' loss and scores: before training, every `train.validate_every` steps, and at the end."""

import math

from bridge.errors import NonFiniteError
from bridge.training.best import VALIDATION_PREFIX
from bridge.training.callbacks import Callback
from bridge.training.passes import run_pass, take_means
from bridge.training.state import GlobalState


def is_validated(state: GlobalState) -> bool:
    """Whether the step that `state.metrics` describes has been validated."""
    return state.validated_step == state.step


def _should_stop(state: GlobalState) -> bool:
    """After a signal there may be little time left to save, but the best step depends on every validation."""
    # A rank that could not read its rows also says so here.
    stop_requested = state.runtime.any(state.stopping or state.stop_requested)
    if state.step == 0:  # the loop saves nothing before its first step
        return stop_requested
    state.stopping = stop_requested
    return stop_requested and state.best is None


def validate(state: GlobalState) -> None:
    """Adds the results to `state.metrics`, unless the run has no validation rows or is stopping."""
    results: dict[str, float] = {}
    batches = 0
    for batch in state.task.validation_batches(state.runtime):
        if _should_stop(state):
            state.reports.clear()
            return
        run_pass(state, batch, training=False)
        batches += 1
    if batches:
        results = take_means(state)
        if not math.isfinite(results["loss"]):
            if state.step == 0:  # the first step will fail alike, and trace it to its layer
                return
            raise NonFiniteError(
                f"The validation loss after step {state.step} is {results['loss']}. "
                f"{state.folder.describe_latest()} Lower optimizer.lr."
            )
    if state.task.scores_replies and not _should_stop(state):
        results |= state.task.validation_scores(state)
    if results:
        state.metrics |= {VALIDATION_PREFIX + name: value for name, value in results.items()}
        state.validated_step = state.step


class Validation(Callback):
    def on_step_end(self, state: GlobalState) -> None:
        every = state.cfg.train.validate_every
        if every is None or (state.stopping and state.best is None):
            return
        # Generating is too slow to repeat one step after the baseline.
        is_first = state.step == 1 and not state.task.scores_replies
        if is_first or state.step % every == 0 or state.step == state.total_steps:
            validate(state)
