"""Hooks into the loop. Each runs on every rank, in the order the callbacks are listed."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from bridge.training.state import GlobalState


class Callback:
    """Subclass it, and override the hooks that you need."""

    reads_weights: ClassVar[bool] = True
    """If its hooks never do, set it to False: `parallel.overlap` may then gather weights while those hooks run."""

    def on_train_start(self, state: GlobalState) -> None:
        """The model is built, and `state.step` is the step resumed from, or 0."""

    def on_step_start(self, state: GlobalState) -> None:
        """Step `state.step + 1` is about to wait for its batch."""

    def before_update(self, state: GlobalState) -> None:
        """Gradients are reduced and not yet clipped. They may be non-finite, in which case no update follows."""

    def explain_non_finite(self, state: GlobalState) -> str | None:
        """The step's loss or gradient is NaN or infinite. Returns a sentence on the cause for the error, or None."""
        return None

    def on_step_end(self, state: GlobalState) -> None:
        """`state.metrics` describes the step just completed. The update has zeroed its gradients."""

    def on_validation(self, state: GlobalState) -> None:
        """`state.metrics` has its `val_` entries. Comes before this callback's `on_step_end`, and also at step 0."""

    def on_save(self, state: GlobalState, checkpoint: Path) -> None:
        """That checkpoint is complete. With `checkpoint.background`, the next step is already under way."""

    def state_dict(self) -> Any:
        """JSON values for a checkpoint to keep, or None. Rank 0's are kept."""
        return None

    def load_state_dict(self, values: Any) -> None:
        """Gives a resumed run's callback what its `state_dict` gave, on every rank, before `on_train_start`."""

    def on_train_end(self, state: GlobalState) -> None:
        """The run finished, or was asked to stop. Not called after an error."""

    def on_error(self, state: GlobalState) -> None:
        """An error is ending the run. Called only if every rank knows, and the weights are those of `state.step`."""

    def close(self, state: GlobalState) -> None:
        """Always called, in reverse order. Must not wait for other ranks, which may be gone."""
