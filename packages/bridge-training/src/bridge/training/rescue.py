"""Saves the steps that an error would otherwise throw away.

Saving takes every rank, and an error may strike only one. That rank answers the others' next question on the
control group (`Runtime.any_of`) with its failure, so all of them arrive here and no step pays for a further message.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from bridge.errors import NonFiniteError, UserError
from bridge.training.callbacks import Callback
from bridge.training.console import say_warning
from bridge.training.runtime import PeerError
from bridge.training.runtime.distributed import Runtime
from bridge.training.state import GlobalState

# How long a rank that has failed waits for the others to finish their callbacks or read their rows.
PATIENCE = timedelta(minutes=2)


def _first_failure(runtime: Runtime, error: Exception) -> Exception:
    """The error of the lowest rank that has one of its own, in a form that every rank can raise."""
    own: Exception | None
    if isinstance(error, PeerError):
        own = None
    elif isinstance(error, UserError):
        own = error
    else:
        own = PeerError(f"Rank {runtime.rank} raised {type(error).__name__}: {error}")
    return next(filter(None, runtime.gather(own)))


@contextmanager
def saving_on_error(state: GlobalState, callbacks: Sequence[Callback]) -> Iterator[None]:
    """Surrounds code that leaves the weights as they were after `state.step`. The error is raised on every rank."""
    runtime = state.runtime
    try:
        yield
    except NonFiniteError:
        raise  # weights that have diverged must not replace a good checkpoint
    except Exception as error:
        is_own = not isinstance(error, PeerError)
        if is_own and not runtime.announce_failure(PATIENCE):
            raise
        failure = _first_failure(runtime, error)
        for callback in callbacks:
            try:
                callback.on_error(state)
            except Exception as further:  # the first error is the one to report
                if runtime.is_main:
                    say_warning(f"{type(callback).__name__} failed too: {further}")
        if is_own:
            raise
        raise failure from None
