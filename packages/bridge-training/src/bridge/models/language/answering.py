"""The model's replies to rows, with their scores."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from bridge.data.attachments import ANY_MARK, MARKS, Media, split_at_marks
from bridge.data.dataset import Dataset
from bridge.data.details import Details
from bridge.data.encoder import Encoder
from bridge.data.index import Sample
from bridge.data.messages import Message
from bridge.data.records import Chat
from bridge.data.rows import BadRowError
from bridge.data.sequence import Sequence
from bridge.errors import DataError
from bridge.models.language.generation.requests import Reply
from bridge.scores import REWARD, Group, Score, Scorer, score_group
from bridge.training.sampling import RowResult

if TYPE_CHECKING:
    from bridge.models.language.task import LanguageTask
    from bridge.training.runtime.distributed import Runtime

_ROWS_CHECKED_TOGETHER = 4096


@dataclass(frozen=True)
class Answer:
    """One reply of the model to a row, as tokens and as text, with its scores."""

    row: Sample
    reply: Reply
    text: str
    expected: str | None
    scores: dict[str, Score]

    @property
    def reward(self) -> float:
        return self.scores[REWARD].total

    def as_result(self) -> RowResult:
        assert self.row.details is not None
        messages = _readable(self.row.details.prompt)
        question = messages[-1]["content"] if messages else ""
        return RowResult(self.row.origin, self.scores, question, self.text, self.expected, self.reply.is_cut_off)

    def as_sample(self, kind: str) -> dict[str, Any]:
        """A line of `samples.jsonl`, without its step."""
        return {"kind": kind, **self.as_result().as_json()}


def chat_of(row: Sample, messages: list[Message]) -> Chat:
    """The first messages of a row, with the media that they mark."""
    assert row.details is not None
    row_media = [span.media for span in row.sequences[0].media]
    if not row_media:
        return Chat(messages, row.details.tools, [])
    remaining = {kind: deque(item for item in row_media if item.kind == kind) for kind in MARKS}
    media: list[Media] = []
    for message in messages:
        media += [remaining[kind].popleft() for _, kind in split_at_marks(message["content"]) if kind]
    return Chat(messages, row.details.tools, media)


def prompt_of_row(task: LanguageTask, row: Sample) -> Sequence:
    """All that comes before the row's last reply."""
    encoder = task.encoder_in_use
    if encoder.use.kind == "prompts":
        return row.sequences[0]
    assert row.details is not None
    try:
        return encoder.media_prompt(chat_of(row, row.details.prompt))
    except BadRowError as error:
        raise DataError(f"{row.origin}: {error}.") from None


def _readable(messages: list[Message]) -> list[Message]:
    """The messages, with `<image>` and the like in place of the reserved characters that mark media."""
    names = {mark: f"<{kind}>" for kind, mark in MARKS.items()}
    spell = partial(ANY_MARK.sub, lambda mark: names[mark[0]])
    return [message | {"content": spell(message["content"])} for message in messages]


def _expected_text(row: Sample, details: Details, encoder: Encoder) -> str | None:
    """The row's own reply, unless it is an unwanted one. Tool calls are spelt as the model would have to write them."""
    if details.reply is None or details.labels == [False]:
        return None
    if "tool_calls" not in details.reply:
        return str(details.reply["content"])
    try:
        return encoder.last_reply_text(chat_of(row, [*details.prompt, details.reply | {"weight": 1}]))
    except BadRowError as error:
        raise DataError(f"{row.origin}: {error}.") from None


def _group(row: Sample, replies: list[Reply], encoder: Encoder, step: int) -> Group:
    details = row.details
    assert details is not None
    return Group(
        origin=row.origin,
        prompt=_readable(details.prompt),
        has_text_prompt=details.has_text_prompt,
        columns=details.columns,
        expected=_expected_text(row, details, encoder),
        expected_calls=details.reply.get("tool_calls", []) if details.reply else [],
        texts=[encoder.reply_text(reply.content) for reply in replies],
        tokens=[reply.tokens for reply in replies],
        step=step,
        header=encoder.reply_header,
        has_only_a_bad_reply=details.labels == [False],
    )


def _try_scorers(row: Sample, scorers: list[Scorer], encoder: Encoder) -> None:
    """On an empty reply, which shows whether the built-in ones can use the row's answer."""
    for scorer in scorers:
        if scorer.is_built_in:
            scorer.score(_group(row, [Reply([], is_cut_off=True)], encoder, step=0))


def refuse_unscorable(rewards: list[Scorer], encoder: Encoder, row: Sample) -> None:
    """For a stream, where such a row is a bad row. Its file cannot be mended without ending the run."""
    try:
        _try_scorers(row, rewards, encoder)
    except DataError as error:
        raise BadRowError(str(error).removeprefix(f"{row.origin}: ").removesuffix(".")) from None


def require_scorable(task: LanguageTask, dataset: Dataset) -> None:
    """Refuses a row whose answer a built-in score cannot use, before a run reaches it.

    Rows with media are not checked, as they are too slow to read.
    """
    encoder = task.encoder_in_use
    train_scorers = task.scorers if task.answers_prompts else task.objective.rewards
    for stream, scorers in ((dataset.train, train_scorers), (dataset.validation, task.scorers)):
        built_in = [scorer for scorer in scorers if scorer.is_built_in]
        if stream is None or not built_in or encoder.media:
            continue
        for rows in stream.in_batches(_ROWS_CHECKED_TOGETHER):
            for place in range(len(rows)):
                _try_scorers(rows[place], built_in, encoder)


def score_replies(
    task: LanguageTask,
    rows: list[Sample],
    replies: list[list[Reply]],
    scorers: list[Scorer],
    runtime: Runtime,
    step: int = 0,
) -> list[list[Answer]]:
    """Scores each row's replies. The ranks share the work, as a scorer may be slow or random. All get the result."""
    own: dict[int, tuple[Group, list[dict[str, Score]]]] = {}
    with runtime.together():
        for number in range(runtime.rank, len(rows), runtime.size):
            group = _group(rows[number], replies[number], task.encoder_in_use, step)
            own[number] = group, score_group(group, scorers)
    scored = {number: result for held in runtime.gather(own) for number, result in held.items()}

    answers = []
    for number, row in enumerate(rows):
        group, scores = scored[number]
        members = zip(replies[number], group.texts, scores, strict=True)
        answers.append([Answer(row, reply, text, group.expected, score) for reply, text, score in members])
    return answers
