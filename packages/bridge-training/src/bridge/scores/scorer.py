"""What a scorer is given, and what it gives."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from bridge.errors import DataError

REWARD = "reward"
"""The name of the weighted sum of a reply's rewards."""


class Score(NamedTuple):
    """A score as a total and its weight. Over many rows both are added before dividing, as a word error rate needs."""

    total: float
    weight: float = 1.0

    @property
    def mean(self) -> float:
        return self.total / self.weight if self.weight else self.total


@dataclass(frozen=True)
class Group:
    """The replies to one row."""

    origin: str
    prompt: list[dict[str, Any]]
    has_text_prompt: bool
    columns: dict[str, Any]
    expected: str | None
    expected_calls: list[dict[str, Any]]
    texts: list[str]
    tokens: list[list[int]]
    step: int = 0
    header: str = ""
    """What the chat template has a model write before its words."""
    has_only_a_bad_reply: bool = False
    """The row is one of KTO's unwanted ones, so it does not say what is right."""


@dataclass(frozen=True)
class Scorer:
    """A metric or a reward, under the name that it is logged by."""

    name: str
    score: Callable[[Group], list[Score | None]]
    """Gives a score for each reply of a group, or None for a reply to which it does not apply."""
    reward_weight: float | None = None
    """Set for a reward."""
    is_built_in: bool = False


def score_group(group: Group, scorers: list[Scorer]) -> list[dict[str, Score]]:
    """Each reply's scores by name, with `REWARD` among them if any scorer is a reward."""
    by_reply: list[dict[str, Score]] = [{} for _ in group.texts]
    for scorer in scorers:
        for scores, score in zip(by_reply, scorer.score(group), strict=True):
            if score is not None:
                scores[scorer.name] = score

    weights = {scorer.name: scorer.reward_weight for scorer in scorers if scorer.reward_weight is not None}
    if not weights:
        return by_reply
    for scores in by_reply:
        earned = [weight * scores[name].mean for name, weight in weights.items() if name in scores]
        if not earned:
            raise DataError(f"{group.origin}: every reward gave None, so nothing says how good the reply is.")
        scores[REWARD] = Score(sum(earned))
    return by_reply


def mean_scores(rows: Iterable[dict[str, Score]]) -> dict[str, float]:
    """The mean of each score over all rows that have it."""
    sums: dict[str, Score] = {}
    for scores in rows:
        for name, score in scores.items():
            total, weight = sums.get(name, (0.0, 0.0))
            sums[name] = Score(total + score.total, weight + score.weight)
    return {name: score.mean for name, score in sums.items()}
