"""Every metric in Weights & Biases. A resumed run continues under the same id."""

from typing import Any

from bridge.errors import ConfigError
from bridge.training.callbacks import Callback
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
    except wandb.Error as error:
        raise ConfigError(f"logging.wandb_project: {error} (WANDB_MODE=offline needs no account.)") from None
    # W&B's own counter cannot go back, and a resumed run repeats the steps after its checkpoint.
    run.define_metric("*", step_metric="step")
    return run


class WeightsAndBiases(Callback):
    def __init__(self) -> None:
        self._exit_code = 1

    def on_train_start(self, state: GlobalState) -> None:
        with state.runtime.together():
            if state.runtime.is_main:
                state.wandb_logger = _start_run(state)

    def on_step_end(self, state: GlobalState) -> None:
        if state.wandb_logger is not None:
            state.wandb_logger.log(dict(state.metrics))

    def on_train_end(self, state: GlobalState) -> None:
        self._exit_code = 0

    def close(self, state: GlobalState) -> None:
        if state.wandb_logger is not None:
            state.wandb_logger.finish(self._exit_code)
