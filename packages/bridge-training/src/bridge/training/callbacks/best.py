"""Compares each validation with the best so far, and stops a run that is out of patience."""

from bridge.errors import ConfigError, did_you_mean
from bridge.training.best import VALIDATION_PREFIX
from bridge.training.callbacks import Callback
from bridge.training.callbacks.validation import is_validated
from bridge.training.state import GlobalState


def _require_metric(state: GlobalState, metrics: dict[str, float]) -> None:
    if state.best is None or not state.cfg.checkpoint.best or state.best.metric in metrics:
        return
    wanted = state.best.metric
    measured = [name for name in metrics if name.startswith(VALIDATION_PREFIX)]
    raise ConfigError(f"checkpoint.best: validation measures no {wanted}. {did_you_mean(wanted, measured)}")


class FollowBest(Callback):
    def __init__(self, follows_others: bool = True) -> None:
        """`follows_others` says that earlier callbacks may add metrics of their own at the end of a step."""
        self._follows_others = follows_others

    def on_validation(self, state: GlobalState) -> None:
        if state.step == 0 and not self._follows_others:
            _require_metric(state, state.metrics)

    def on_train_start(self, state: GlobalState) -> None:
        self._counted_step = state.step

    def on_step_end(self, state: GlobalState) -> None:
        if state.best is None or not is_validated(state):
            return
        _require_metric(state, self._count(state))
        if state.is_out_of_patience:
            state.stopping = True

    def on_error(self, state: GlobalState) -> None:
        """An earlier callback may have failed after the validation, and that step is about to be saved."""
        if state.best is not None:
            self._count(state)

    def _count(self, state: GlobalState) -> dict[str, float]:
        """Returns rank 0's metrics, which decide: a callback may have added its own there alone."""
        assert state.best is not None
        metrics = state.runtime.gather(state.metrics)[0]
        if state.step > self._counted_step and state.best.metric in metrics:
            self._counted_step = state.step
            state.best = state.best.after(state.step, float(metrics[state.best.metric]))
        return metrics
