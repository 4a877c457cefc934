"""From the names in a config to scorers."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from bridge.errors import ConfigError, did_you_mean
from bridge.scores.built_in import BUILT_IN, COMPARE_WITH_THE_ROW, matches
from bridge.scores.functions import scores_from
from bridge.scores.scorer import REWARD, Group, Score, Scorer
from bridge.user_code import load_function

type Named = str | Callable[..., Any]

PATTERN = "pattern:"
_RESERVED = ("loss", "cut_off", "rows", "step", "intervals", "source", "difference", "changed", REWARD)


def is_built_in(name: str) -> bool:
    """Whether a metric's or a reward's name needs no code of the user's."""
    return name in BUILT_IN or name.startswith(PATTERN)


def as_list(named: Named | Sequence[Named]) -> list[Named]:
    """A program may give one function or name where it could give several."""
    return [named] if isinstance(named, str) or callable(named) else list(named)


def _for_each_reply(score: Callable[[Group, str], Score], group: Group) -> list[Score | None]:
    return [score(group, text) for text in group.texts]


def _built_in(name: str, group: Group) -> list[Score | None]:
    if group.has_only_a_bad_reply and name in COMPARE_WITH_THE_ROW:
        return [None] * len(group.texts)
    return _for_each_reply(BUILT_IN[name], group)


def _scorer(named: Named, key: str) -> Scorer:
    if not isinstance(named, str):
        name = getattr(named, "__name__", type(named).__name__)
        return Scorer(name, partial(scores_from, named, name))
    if named in BUILT_IN:
        return Scorer(named, partial(_built_in, named), is_built_in=True)
    if named.startswith(PATTERN):
        try:
            pattern = re.compile(named.removeprefix(PATTERN), re.DOTALL)
        except re.error as error:
            raise ConfigError(f"{key}: {named} is no regular expression ({error}).") from None
        return Scorer("pattern", partial(_for_each_reply, partial(matches, pattern)))
    if ":" not in named:
        known = did_you_mean(named, [*BUILT_IN, f"{PATTERN}REGEX"])
        raise ConfigError(f"{key}: {named} is not built in. {known} Your own function is written module:name.")
    return Scorer(named.rpartition(":")[2], partial(scores_from, load_function(named, key), named))


def _with_distinct_names(scorers: list[Scorer], taken: Sequence[str] = ()) -> list[Scorer]:
    """A second `pattern` becomes `pattern_2`."""
    names = set(taken)
    distinct = []
    for scorer in scorers:
        name = scorer.name
        number = 2
        while name in names:
            name = f"{scorer.name}_{number}"
            number += 1
        names.add(name)
        distinct.append(replace(scorer, name=name))
    return distinct


def load_metrics(names: Sequence[Named], key: str = "eval.metrics") -> list[Scorer]:
    """A scorer for each metric's name or function. The loss may be listed, and gets none as it is always measured."""
    wanted = [name for name in dict.fromkeys(names) if name != "loss"]
    return _with_distinct_names([_scorer(name, key) for name in wanted], _RESERVED)


def load_rewards(names: Sequence[Named], weights: Sequence[float] | None) -> list[Scorer]:
    """A scorer for each reward's name or function, with its weight. By default each weighs 1."""
    if weights is not None and len(weights) != len(names):
        raise ConfigError(f"grpo.reward_weights has {len(weights)} weights for {len(names)} rewards.")
    rewards = []
    for named, weight in zip(names, weights or [1.0] * len(names), strict=True):
        if named == "wer" and weight > 0:
            raise ConfigError("grpo.rewards: wer counts errors, so it needs a negative weight in grpo.reward_weights.")
        scorer = _scorer(named, "grpo.rewards")
        rewards.append(replace(scorer, name=f"{REWARD}_{scorer.name}", reward_weight=weight))
    return _with_distinct_names(rewards, taken=["reward_std"])
