"""The error for a step whose loss or gradient is NaN or infinite."""

from collections.abc import Sequence
from itertools import chain

from bridge.errors import NonFiniteError, some_of
from bridge.training import addons, plugins
from bridge.training.callbacks import Callback
from bridge.training.state import GlobalState


def _describe_rows(state: GlobalState) -> str:
    assert state.batch is not None
    rows = f"Its rows: {some_of(chain(*state.batch.origins))}."
    package = plugins.not_installed(addons.GROUP).get("trace_non_finite")
    return f"{rows} {package} finds the layer." if package else rows


def non_finite_error(
    state: GlobalState, callbacks: Sequence[Callback], loss: float, grad_norm: float
) -> NonFiniteError:
    """Asks each callback for the cause. If none knows it, the message names the step's rows."""
    explanations = [callback.explain_non_finite(state) for callback in callbacks]
    cause = " ".join(filter(None, explanations)) or _describe_rows(state)
    return NonFiniteError(
        f"Step {state.step + 1} has loss {loss} and gradient norm {grad_norm}, so its update was not applied. "
        f"{state.folder.describe_latest()} {cause} If the weights and rows are sound, lower optimizer.lr."
    )
