"""`bridge eval`: a model's loss and scores on held-out rows and, for a run, whether they beat its source's."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bridge.errors import DataError
from bridge.scores import mean_scores
from bridge.scores.intervals import Interval, interval_of_difference, interval_of_mean
from bridge.scores.loading import as_list, is_built_in
from bridge.training.answering import answer_all, for_rows, prepared_task, subject_of
from bridge.training.best import measures_errors
from bridge.training.config import ConfigContainer
from bridge.training.console import say
from bridge.training.runtime.quiet import silence_libraries
from bridge.training.sampling import RowResult, Sampling
from bridge.training.task import Task

type Metric = str | Callable[..., Any]

_SHOWN_ROWS = 3
_SHOWN_CHARACTERS = 100


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` measured: each row's results, and for a run also those of the model that it started from."""

    results: list[RowResult]
    source_results: list[RowResult] = field(default_factory=list)
    """For a run: of the model that it started as, on the same rows."""
    step: int | None = None

    @property
    def scores(self) -> dict[str, float]:
        """The mean of each metric over the rows, by name."""
        return mean_scores(result.scores for result in self.results)

    @property
    def source_scores(self) -> dict[str, float]:
        """The same means for the model that the run started from."""
        return mean_scores(result.scores for result in self.source_results)

    def interval(self, name: str) -> Interval:
        """The 95% confidence interval of a metric's mean."""
        return interval_of_mean([result.scores[name] for result in self.results if name in result.scores])

    def _pairs(self, name: str) -> list[tuple[RowResult, RowResult]]:
        """Before and after, for the rows that have the score in both."""
        pairs = zip(self.source_results, self.results, strict=False)
        return [(before, after) for before, after in pairs if name in before.scores and name in after.scores]

    @property
    def compared(self) -> list[str]:
        """The names of the metrics that both the run and its source have."""
        return [name for name in self.scores if self._pairs(name)]

    def interval_of_change(self, name: str) -> Interval:
        """The 95% confidence interval of how much training changed a metric."""
        scores = [(before.scores[name], after.scores[name]) for before, after in self._pairs(name)]
        return interval_of_difference(scores)

    def changed_rows(self, name: str) -> dict[str, list[tuple[RowResult, RowResult]]]:
        """The rows that got `better` and those that got `worse` in a metric, the largest change first."""
        direction = -1 if measures_errors(name) else 1

        def gain(pair: tuple[RowResult, RowResult]) -> float:
            before, after = pair
            return direction * (after.scores[name].mean - before.scores[name].mean)

        ordered = sorted(self._pairs(name), key=lambda pair: -abs(gain(pair)))
        return {
            "better": [pair for pair in ordered if gain(pair) > 0],
            "worse": [pair for pair in ordered if gain(pair) < 0],
        }

    def to_json(self) -> str:
        """What `bridge eval --json` prints."""
        values: dict[str, Any] = self.scores | {"rows": len(self.results)}
        values["intervals"] = {name: self.interval(name) for name in self.scores}
        if self.source_results:
            values |= {"step": self.step, "source": self.source_scores}
            values["difference"] = {name: self.interval_of_change(name) for name in self.compared}
            values["changed"] = {
                name: {way: [after.origin for _, after in pairs] for way, pairs in self.changed_rows(name).items()}
                for name in self.compared
                if name != "loss"
            }
        return json.dumps(values, indent=2)

    def lines(self) -> list[dict[str, Any]]:
        """One JSON object for each row, as `bridge eval --out` writes them."""
        lines = [result.as_json() for result in self.results]
        for line, before in zip(lines, self.source_results, strict=False):
            line |= {"source_reply": before.reply, "source_scores": before.as_json()["scores"]}
        return lines


def _results(config: ConfigContainer, metrics: list[Metric], sampling: Sampling) -> tuple[list[RowResult], list[str]]:
    """One model's loss and scores on each row, and the notices about the rows."""
    questions: list[tuple[Task, Sampling]] = []
    notices: list[str] = []
    if metrics:
        task, notices = prepared_task(config, as_prompts=True, metrics=metrics)
        questions.append((task, sampling))
    try:
        task, about_the_loss = prepared_task(config, as_prompts=False)
        questions.append((task, replace(sampling, measures_loss=True)))
        notices = notices or about_the_loss
    except DataError as error:
        if not metrics:
            raise DataError(f"{error} Rows that hold no reply to take the loss of need a --metric.") from None
        notices.append(f"there is no loss, since the rows could not be trained on as they are. {error}")

    results, *more = answer_all(questions)
    losses = {result.origin: result.scores for listed in more for result in listed}
    return [replace(result, scores=losses.get(result.origin, {}) | result.scores) for result in results], notices


def evaluate(
    run_or_model: str | Path,
    rows: str | Path,
    metrics: Sequence[Metric] | None = None,
    *,
    max_new_tokens: int | None = None,
    with_source: bool = True,
    changes: Mapping[str, Any] | None = None,
    step: int | None = None,
    best: bool = False,
    ema: bool = True,
    trust_remote_code: bool = False,
) -> Evaluation:
    """Measures the loss of a run or a model on `rows`, and scores its greedy replies with `metrics`.

    Without `metrics`, a run is scored with the built-in ones that it was trained with; code that its folder names is
    never imported. With `with_source`, the model that the run started from is measured on the same rows.
    """
    silence_libraries()
    with subject_of(run_or_model, step=step, best=best, ema=ema, trust_remote_code=trust_remote_code) as subject:
        named = list(filter(is_built_in, subject.metrics)) if metrics is None else as_list(metrics)
        scored: list[Metric] = [metric for metric in named if metric != "loss"]
        sampling = Sampling(max_new_tokens or subject.max_new_tokens or Sampling.max_new_tokens)
        results, notices = _results(for_rows(subject.config, rows, changes or {}), scored, sampling)
    for notice in notices:
        say(f"Note: {notice}")
    if subject.source is None or not with_source:
        return Evaluation(results, step=subject.step)
    source_results, _ = _results(for_rows(subject.source, rows, changes or {}), scored, sampling)
    return Evaluation(results, source_results, subject.step)


def _one_line(text: str | None) -> str:
    words = " ".join((text or "").split())
    return words if len(words) <= _SHOWN_CHARACTERS else f"{words[: _SHOWN_CHARACTERS - 3]}..."


def _show_changes(report: Evaluation, name: str) -> None:
    changed = report.changed_rows(name)
    say(f"\n{name}: {len(changed['better']):,} rows got better, and {len(changed['worse']):,} worse")
    for way, pairs in changed.items():
        shown = _SHOWN_ROWS if way == "worse" else 1
        for before, after in pairs[:shown]:
            say(f"  {way}: {after.origin}")
            say(f"    prompt  {_one_line(after.prompt)}")
            say(f"    before  {_one_line(before.reply)}\n    after   {_one_line(after.reply)}")


def show(report: Evaluation) -> None:
    """Prints the table of scores, and for a run some rows whose scores changed."""
    scores = report.scores
    width = max(map(len, [*scores, "metric"])) + 2
    counted = f"{len(report.results):,} rows"
    if not report.source_results:
        say(f"{counted}\n{'metric':<{width}}{'score':>9}   95% interval")
        for name, score in scores.items():
            low, high = report.interval(name)
            say(f"{name:<{width}}{score:>9.4f}   {low:.4f} to {high:.4f}")
    else:
        say(f"{counted}\n{'metric':<{width}}{'source':>9}{f'step {report.step}':>12}{'change':>10}   95% interval")
        for name in report.compared:
            before = report.source_scores[name]
            low, high = report.interval_of_change(name)
            verdict = "  (within noise)" if low <= 0 <= high else ""
            cells = f"{before:>9.4f}{scores[name]:>12.4f}{scores[name] - before:>+10.4f}"
            say(f"{name:<{width}}{cells}   {low:+.4f} to {high:+.4f}{verdict}")
    for name in report.compared:
        if name != "loss":
            _show_changes(report, name)
    for label, results in (("", report.results), (" of the source", report.source_results)):
        cut_off = sum(result.is_cut_off for result in results)
        if cut_off:
            say(f"Note: {cut_off:,} replies{label} were cut off; --max-new-tokens allows longer ones")
