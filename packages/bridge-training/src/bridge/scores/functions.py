"""Calls a user's function as TRL calls a reward: with `prompts`, `completions` and the row's other columns."""

import asyncio
import copy
import functools
import inspect
import math
from collections.abc import Callable
from threading import Thread
from types import SimpleNamespace
from typing import Any

from bridge.errors import DataError
from bridge.scores.scorer import Group, Score


def _arguments(group: Group) -> dict[str, Any]:
    """A row with a text prompt gets texts, and one with messages gets lists of messages."""
    if group.has_text_prompt:
        prompt = group.prompt[-1]["content"]
        completions: list[Any] = list(group.texts)
    else:
        prompt = group.prompt
        completions = [[{"role": "assistant", "content": text}] for text in group.texts]
    for_the_row = {"expected": group.expected, **group.columns, "prompts": prompt}
    arguments = {name: [copy.deepcopy(value) for _ in group.texts] for name, value in for_the_row.items()}
    return arguments | {
        "completions": completions,
        "completion_ids": copy.deepcopy(group.tokens),
        "trainer_state": SimpleNamespace(global_step=group.step),
    }


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """The loop that runs async functions.

    There is one for all calls, since clients and locks belong to a loop. It has a thread, since a notebook runs one.
    """
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="bridge-scores", daemon=True).start()
    return loop


def _called(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Calls a plain or an async function with those of the arguments that it takes."""
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        arguments = {name: value for name, value in arguments.items() if name in parameters}
    result = function(**arguments)
    if inspect.iscoroutine(result):
        return asyncio.run_coroutine_threadsafe(result, _event_loop()).result()
    return result


def _as_score(value: Any, name: str, group: Group, text: str) -> Score | None:
    if value is None:
        return None
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise DataError(f"{group.origin}: {name} gave {value!r:.60}, which is no finite number, for {text[:200]!r}.")
    return Score(number)


def scores_from(function: Callable[..., Any], name: str, group: Group) -> list[Score | None]:
    """The score that a user's function gives each reply of a group. `name` is what errors call the function."""
    try:
        result = _called(function, _arguments(group))
    except Exception as error:  # the user's own code
        raise DataError(f"{group.origin}: {name} raised {type(error).__name__}: {error}") from error
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(group.texts):
        raise DataError(
            f"{group.origin}: {name} should give a list with a number for each of the {len(group.texts)} completions, "
            f"and gave {result!r:.80}."
        )
    return [_as_score(value, name, group, text) for value, text in zip(values, group.texts, strict=True)]
