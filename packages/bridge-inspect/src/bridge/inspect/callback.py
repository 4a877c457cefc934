"""Attaches tensor inspection to Bridge's loop."""

from pathlib import Path

from bridge.errors import ConfigError
from bridge.settings import user_path
from bridge.training import tensor_inspect
from bridge.training.callbacks import Callback
from bridge.training.callbacks.logger import Outage
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.config import ConfigContainer
from bridge.training.runtime.distributed import Runtime
from bridge.training.state import GlobalState


class _RunLoggers:
    """The run's TensorBoard and W&B, which open after this callback starts and commit each step after it ends."""

    def __init__(self, state: GlobalState) -> None:
        self._state = state
        self._outage = Outage("W&B")

    def add_scalar(self, name: str, value: float, step: int) -> None:
        if self._state.tensorboard_logger is not None:
            self._state.tensorboard_logger.add_scalar(name, value, step)

    def log(self, values: dict[str, float], step: int) -> None:
        if self._state.wandb_logger is not None:
            with self._outage.tolerated():
                self._state.wandb_logger.log(values, commit=False)


def _claim(log_dir: Path, folder: RunFolder) -> None:
    """A second run would replace the first one's statistics."""
    with folder.writing():
        log_dir.mkdir(parents=True, exist_ok=True)
        owner = log_dir / "run-id"
        if not owner.exists():
            owner.write_text(folder.run_id)
        if owner.read_text() != folder.run_id:
            raise ConfigError(f"tensor_inspect.log_dir: {log_dir} holds another run's statistics. Choose a new folder.")


class TensorInspection(Callback):
    """Logs layer statistics in a run. It must be made before the model, for Transformer Engine's layers."""

    def __init__(self, config: ConfigContainer, runtime: Runtime, folder: RunFolder) -> None:
        settings = config.tensor_inspect
        if settings.init_training_step:
            raise ConfigError("tensor_inspect.init_training_step is for your own loop; a run knows its step. Unset it.")
        self._config = settings.model_copy(update={"log_dir": settings.log_dir or str(folder.inspection)})
        try:
            with runtime.together():
                if settings.log_dir and runtime.is_main:
                    _claim(user_path(settings.log_dir), folder)
                try:
                    tensor_inspect.initialize_tensor_inspect_pre_model_initialization(self._config)
                except ImportError as error:
                    raise ConfigError(str(error)) from None
        except BaseException:
            self.end()
            raise

    def on_train_start(self, state: GlobalState) -> None:
        loggers = _RunLoggers(state)
        with state.runtime.together(), state.folder.writing():
            tensor_inspect.finalize_tensor_inspect_post_model_initialization(
                self._config, list(state.model), loggers, loggers, state.step
            )

    def before_update(self, state: GlobalState) -> None:
        tensor_inspect.current_session().before_update()

    def on_step_end(self, state: GlobalState) -> None:
        with state.runtime.together(), state.folder.writing():
            tensor_inspect.tensor_inspect_step_if_enabled(self._config)

    def end(self) -> None:
        tensor_inspect.tensor_inspect_end_if_enabled(self._config)
