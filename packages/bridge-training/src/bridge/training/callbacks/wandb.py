"""Every metric in Weights & Biases. A resumed run continues under the same id."""

from typing import Any

from bridge.errors import ConfigError
from bridge.training.callbacks.logger import Logger, Outage
from bridge.training.console import say_warning
from bridge.training.state import GlobalState


def _start_run(state: GlobalState) -> Any:
    try:
        import wandb
    except ImportError:
        raise ConfigError("logging.wandb_project needs the wandb extra: pip install 'bridge-training[wandb]'") from None
    try:
        run = wandb.init(
            project=state.cfg.logging.wandb_project,
            name=state.cfg.logging.wandb_name or state.folder.path.resolve().name,
            id=state.folder.run_id,
            resume="allow",
            dir=state.folder.path,
            config=state.cfg.model_dump(mode="json"),
        )
    except (wandb.errors.UsageError, wandb.errors.AuthenticationError) as error:
        raise ConfigError(f"logging.wandb_project: {error} (WANDB_MODE=offline needs no account.)") from None
    except Exception as error:  # such as an outage just as a job is requeued
        say_warning(f"Cannot start W&B, and training goes on without it: {error}")
        return None
    # W&B's own counter cannot go back, and a resumed run repeats the steps after its checkpoint.
    run.define_metric("*", step_metric="step")
    return run


class WeightsAndBiases(Logger):
    def __init__(self) -> None:
        self._exit_code = 1
        self._outage = Outage("W&B")

    def on_train_start(self, state: GlobalState) -> None:
        super().on_train_start(state)
        with state.runtime.together():
            if state.runtime.is_main:
                state.wandb_logger = _start_run(state)

    def log(self, state: GlobalState) -> None:
        if state.wandb_logger is not None:
            with self._outage.tolerated():
                state.wandb_logger.log(dict(state.metrics))

    def on_train_end(self, state: GlobalState) -> None:
        self._exit_code = 0

    def close(self, state: GlobalState) -> None:
        if state.wandb_logger is not None:
            with self._outage.tolerated():
                state.wandb_logger.finish(self._exit_code)
