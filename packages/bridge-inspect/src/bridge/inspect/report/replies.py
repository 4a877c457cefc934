"""The replies in `samples.jsonl`, grouped by prompt so that earlier and later ones stand side by side."""

from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel, ValidationError, field_validator

from bridge.inspect import history
from bridge.inspect.report.run import LoggedRun
from bridge.inspect.report.tables import label_of

FILE = "samples.jsonl"
MAX_CHARACTERS = 4000
MAX_VALIDATION_PROMPTS = 24
MAX_ROLLOUT_PROMPTS = 2
"""At each step that is shown."""
MAX_ROLLOUTS_OF_A_PROMPT = 16


class LoggedSample(BaseModel):
    """One line of the file."""

    step: int
    kind: Literal["validation", "rollout"]
    origin: str
    prompt: str
    reply: str
    expected: str | None = None
    scores: dict[str, float | None] = {}

    @field_validator("prompt", "reply", "expected")
    @classmethod
    def _shortened(cls, text: str | None) -> str | None:
        if text is None or len(text) <= MAX_CHARACTERS:
            return text
        half = MAX_CHARACTERS // 2
        return f"{text[:half]}\n[… {len(text) - MAX_CHARACTERS:,} characters left out …]\n{text[-half:]}"


@dataclass
class LabelledReply:
    """A reply, with the run and the step that it came from."""

    run: LoggedRun
    label: str
    sample: LoggedSample


@dataclass
class AnsweredPrompt:
    """A prompt, with its replies from several steps or runs."""

    origin: str
    text: str
    expected: str | None
    replies: list[LabelledReply] = field(default_factory=list)

    @property
    def scores_differ(self) -> bool:
        return any(reply.sample.scores != self.replies[0].sample.scores for reply in self.replies)


@dataclass
class Replies:
    """The replies on the page: those of validations, and those that were sampled in training (rollouts)."""

    validation: list[AnsweredPrompt]
    unshown_prompts: int
    rollouts: list[AnsweredPrompt]


def _telling_samples(run: LoggedRun) -> list[LoggedSample]:
    """Of each kind, those of the first step and the last, and of the best validation. No others stay in memory."""
    path = run.folder.path / FILE
    kept: dict[str, dict[int, list[LoggedSample]]] = {}
    for number, entry in history.read_lines(path):
        try:
            sample = LoggedSample.model_validate(entry)
        except ValidationError:
            raise history.damaged_line(path, number) from None
        by_step = kept.setdefault(sample.kind, {})
        by_step.setdefault(sample.step, []).append(sample)
        telling = {min(by_step), max(by_step), run.best_step if sample.kind == "validation" else None}
        kept[sample.kind] = {step: by_step[step] for step in sorted(by_step) if step in telling}
    return [sample for by_step in kept.values() for samples in by_step.values() for sample in samples]


def _by_prompt(replies: list[LabelledReply]) -> list[AnsweredPrompt]:
    prompts: dict[tuple[str, str, str | None], AnsweredPrompt] = {}
    for reply in replies:
        sample = reply.sample
        # Rows about different pictures may have one text, and two runs may have reached one file by different paths.
        place_in_file = sample.origin.rpartition("/")[2]
        key = (place_in_file, sample.prompt, sample.expected)
        prompts.setdefault(key, AnsweredPrompt(sample.origin, sample.prompt, sample.expected)).replies.append(reply)
    return list(prompts.values())


def _rollouts(run: LoggedRun, samples: list[LoggedSample]) -> list[AnsweredPrompt]:
    prompts = []
    for step in dict.fromkeys(sample.step for sample in samples):
        replies = [LabelledReply(run, f"step {step:,}", sample) for sample in samples if sample.step == step]
        prompts += _by_prompt(replies)[:MAX_ROLLOUT_PROMPTS]
    for prompt in prompts:
        del prompt.replies[MAX_ROLLOUTS_OF_A_PROMPT:]
    return prompts


def read_replies(runs: list[LoggedRun]) -> Replies:
    """Chooses the replies to show. Prompts whose scores changed come first."""
    validated = []
    rollouts = []
    for run in runs:
        samples = _telling_samples(run)
        validated += [LabelledReply(run, label_of(run, s.step), s) for s in samples if s.kind == "validation"]
        rollouts += _rollouts(run, [sample for sample in samples if sample.kind == "rollout"])
    prompts = sorted(_by_prompt(validated), key=lambda prompt: not prompt.scores_differ)
    unshown = max(len(prompts) - MAX_VALIDATION_PROMPTS, 0)
    return Replies(prompts[:MAX_VALIDATION_PROMPTS], unshown, rollouts)
