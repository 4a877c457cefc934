"""The user's own callbacks: making those that a config names, and carrying their state through a checkpoint."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from bridge.errors import ConfigError
from bridge.training.callbacks import Callback
from bridge.training.console import say
from bridge.user_code import load_function


def load_callbacks(names: Sequence[str]) -> list[Callback]:
    """Imports and makes the callbacks that a config names as `module:name`."""
    callbacks = []
    for name in names:
        make = load_function(name, "callbacks")
        try:
            callback = make()
        except Exception as error:  # the user's own code
            raise ConfigError(f"callbacks: {name}() raised {type(error).__name__}: {error}") from error
        if not isinstance(callback, Callback):
            raise ConfigError(
                f"callbacks: {name}() gives a {type(callback).__name__}, and no bridge.training.callbacks.Callback."
            )
        callbacks.append(callback)
    return callbacks


def _named(callbacks: Sequence[Callback]) -> Iterator[tuple[str, Callback]]:
    """Names callbacks by class and place within it, so that adding or removing one leaves the others their state."""
    seen: Counter[str] = Counter()
    for callback in callbacks:
        name = type(callback).__name__
        seen[name] += 1
        unique_name = name if seen[name] == 1 else f"{name} {seen[name]}"
        yield unique_name, callback


def collect_states(callbacks: Sequence[Callback]) -> dict[str, Any]:
    """Each callback's `state_dict` by name, as JSON values for a checkpoint."""
    states = {}
    for name, callback in _named(callbacks):
        values = callback.state_dict()
        try:
            if values is not None:
                states[name] = json.loads(json.dumps(values))
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"{name}.state_dict() must give JSON values, which run no code when read: {error}."
            ) from None
    return states


def restore_states(callbacks: Sequence[Callback], states: dict[str, Any]) -> None:
    """Gives each callback the state that a checkpoint holds for it."""
    present = dict(_named(callbacks))
    for name, values in states.items():
        if name in present:
            present[name].load_state_dict(values)
        else:
            say(f"Note: the checkpoint holds the state of the callback {name}, which this run does not have")
