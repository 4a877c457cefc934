"""Hooks into the loop. Each runs on every rank, in the order the callbacks are listed."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bridge.training.state import GlobalState


class Callback:
    def on_train_start(self, state: GlobalState) -> None:
        """The model is built, and `state.step` is the step resumed from, or 0."""

    def on_step_start(self, state: GlobalState) -> None:
        """Step `state.step + 1` is about to wait for its batch."""

    def before_update(self, state: GlobalState) -> None:
        """Gradients are reduced and not yet clipped. They may be non-finite, in which case no update follows."""

    def on_step_end(self, state: GlobalState) -> None:
        """`state.metrics` describes the step just completed."""

    def on_train_end(self, state: GlobalState) -> None:
        """The run finished, or was asked to stop. Not called after an error."""

    def on_error(self, state: GlobalState) -> None:
        """An error is ending the run. Called only if every rank knows, and the weights are those of `state.step`."""

    def close(self, state: GlobalState) -> None:
        """Always called, in reverse order. Must not wait for other ranks, which may be gone."""
