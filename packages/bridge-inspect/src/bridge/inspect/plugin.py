"""What this package adds to Bridge through its entry points: two add-ons and a command.

Every `bridge` command loads this module, so each function imports what it needs only when it is used.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bridge.training.callbacks import Callback
from bridge.training.console import say

if TYPE_CHECKING:
    from bridge.training.checkpoint.folder import RunFolder
    from bridge.training.config import ConfigContainer
    from bridge.training.runtime.distributed import Runtime
    from bridge.training.state import GlobalState


class NonFiniteTracer(Callback):
    """Finds the layer in which a NaN or an infinity began, by running the failed step again."""

    reads_weights = False  # only after its own forward pass, which has waited for them

    def explain_non_finite(self, state: GlobalState) -> str:
        from bridge.inspect.tracing import trace_non_finite

        return trace_non_finite(state)


@contextmanager
def attach_tracer(config: ConfigContainer, runtime: Runtime, folder: RunFolder) -> Iterator[list[Callback]]:
    """Every run gets the tracer, which costs nothing until a step fails."""
    yield [NonFiniteTracer()]


@contextmanager
def attach_inspection(config: ConfigContainer, runtime: Runtime, folder: RunFolder) -> Iterator[list[Callback]]:
    """Logs statistics of the layers' tensors, if `tensor_inspect.enabled` is set."""
    if not config.tensor_inspect.enabled:
        yield []
        return
    from bridge.inspect.callback import TensorInspection

    inspection = TensorInspection(config, runtime, folder)
    try:
        yield [inspection]
    finally:
        inspection.end()


def inspect_command(
    run: Annotated[list[Path], typer.Argument(metavar="RUN...", help="A run's output folder, or several to compare.")],
    out: Annotated[Path | None, typer.Option(help="Default: in the first run's inspect folder.")] = None,
) -> None:
    """Write one HTML page of curves, scores, samples, speed, settings and layers."""
    from bridge.inspect.report import write_report

    say(f"Wrote {write_report(run, out)}")
