"""The life cycle of tensor inspection, for Bridge's loop or your own.

Each public function does nothing when its config is None or disabled. In a distributed job, every
rank calls each of them.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from bridge.errors import UserError
from bridge.training.config import TensorInspectConfig
from bridge.training.console import say

if TYPE_CHECKING:
    from torch import nn

    from bridge.inspect.session import InspectionSession

MISSING_NVINSPECT_MSG = "nvdlfw_inspect is not available. Please install it with `pip install nvdlfw-inspect`."

# The library keeps its own state in globals, so a process has one session at a time.
_session: InspectionSession | None = None


def _is_on(config: TensorInspectConfig | None) -> bool:
    if config is None or not config.enabled:
        return False
    if importlib.util.find_spec("nvdlfw_inspect") is None:
        raise ImportError(MISSING_NVINSPECT_MSG)
    return True


@contextmanager
def _reporting(action: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise  # already says what is wrong
    except Exception as error:
        say(f"Tensor inspection failed to {action}: {error}")
        raise


def current_session() -> InspectionSession:
    """The inspection that is running in this process."""
    if _session is None:
        raise RuntimeError("Call initialize_tensor_inspect_pre_model_initialization first.")
    return _session


def initialize_tensor_inspect_pre_model_initialization(tensor_inspect_config: TensorInspectConfig | None) -> None:
    """Checks the features and starts the library. After a failure it can be called again."""
    global _session
    if tensor_inspect_config is not None and _is_on(tensor_inspect_config):
        from bridge.inspect.session import InspectionSession

        with _reporting("start"):
            if _session is not None:
                raise ValueError("it is already running; call tensor_inspect_end_if_enabled first")
            _session = InspectionSession(tensor_inspect_config)


def _maybe_attach_metric_loggers(tensorboard_logger: Any | None, wandb_logger: Any | None) -> None:
    """Sends statistics to a TensorBoard writer, and to anything with W&B's `log`. Never raises."""
    try:
        from bridge.inspect.library import attach_sinks

        attach_sinks(tensorboard_logger, wandb_logger)
    except Exception as error:
        say(f"Tensor inspection could not attach its loggers: {error}")


def finalize_tensor_inspect_post_model_initialization(
    tensor_inspect_config: TensorInspectConfig | None,
    model: list[nn.Module],
    tensorboard_logger: Any | None,
    wandb_logger: Any | None,
    current_training_step: int | None = None,
) -> None:
    """Names the layers and hooks those that are selected. `current_training_step` counts the steps already done."""
    if _is_on(tensor_inspect_config):
        with _reporting("attach to the model"):
            session = current_session()
            _maybe_attach_metric_loggers(tensorboard_logger, wandb_logger)
            session.attach(model, current_training_step)


def tensor_inspect_step_if_enabled(tensor_inspect_config: TensorInspectConfig | None) -> None:
    """After each optimizer step: reduces and logs what that step collected."""
    if _is_on(tensor_inspect_config):
        with _reporting("log a step"):
            if _session is not None:
                _session.step()


def tensor_inspect_end_if_enabled(tensor_inspect_config: TensorInspectConfig | None) -> None:
    """Removes the hooks and closes the logs. Never raises, and is safe to repeat."""
    global _session
    if tensor_inspect_config is not None and tensor_inspect_config.enabled and _session is not None:
        session = _session
        _session = None
        try:
            session.close()
        except Exception as error:
            say(f"Tensor inspection failed to shut down: {error}")
