"""Compares each validation with the best so far, and stops a run that is out of patience."""

from bridge.errors import ConfigError, did_you_mean
from bridge.training.best import VALIDATION_PREFIX
from bridge.training.callbacks import Callback
from bridge.training.state import GlobalState


class FollowBest(Callback):
    def on_step_end(self, state: GlobalState) -> None:
        if state.best is None or f"{VALIDATION_PREFIX}loss" not in state.metrics:
            return
        metrics = state.runtime.gather(state.metrics)[0]  # a callback may have added its own on rank 0 alone
        wanted = state.best.metric
        if wanted not in metrics:
            measured = [name for name in metrics if name.startswith(VALIDATION_PREFIX)]
            raise ConfigError(f"checkpoint.best: validation measures no {wanted}. {did_you_mean(wanted, measured)}")
        state.best = state.best.after(state.step, float(metrics[wanted]))
        if state.is_out_of_patience:
            state.stopping = True
