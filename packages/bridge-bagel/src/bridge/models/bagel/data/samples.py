"""Turns a record into a sample, making the official random choices among its captions, steps and frames."""

from dataclasses import dataclass, field
from itertools import pairwise
from random import Random
from typing import Any

from bridge.models.bagel.architecture import BagelArchitecture
from bridge.models.bagel.config import BagelDataConfig
from bridge.models.bagel.data.chats import ChatTurn, drawn_images
from bridge.models.bagel.data.energon import BagelSample
from bridge.models.bagel.data.images import Sizing, sizing
from bridge.models.bagel.data.plans import entry
from bridge.models.bagel.data.records import IMAGE_MARKER, VIDEO_MARKER, Record
from bridge.models.bagel.tokens import BagelTokenizer


@dataclass
class _SampleDraft:
    """A sample being put together.

    Images are not opened: each is a mapping with its final `shape`, its `number` in the record, and the `address`.
    """

    record: Record
    address: dict[str, Any]
    tokens: BagelTokenizer
    plan: list[dict[str, Any]] = field(default_factory=list)
    texts: list[list[int]] = field(default_factory=list)
    images: list[dict[str, Any]] = field(default_factory=list)
    patches: int = 0

    def text(self, text: str, *, droppable: bool = False, loss: bool = False) -> None:
        ids = self.tokens.encode(text)
        if ids or droppable:
            self.plan.append(entry("text", droppable=droppable, loss=loss))
            self.texts.append(ids)

    def image(self, item: dict[str, Any], number: int, sizes: Sizing, sharing: int = 1, **frame: Any) -> None:
        """Adds the record's image `number`. So many images are `sharing` the limit on pixels."""
        stored = self.record["images"][number]
        width, height = sizes.size((stored["width"], stored["height"]), sharing)
        self.plan.append(item)
        self.images.append({"shape": [3, height, width], "number": number, **self.address, **frame})
        self.patches += width * height // sizes.stride**2


class SampleBuilder:
    """Turns records into samples, at the run's image sizes."""

    def __init__(self, data: BagelDataConfig, shape: BagelArchitecture, tokens: BagelTokenizer) -> None:
        self._data = data
        self._tokens = tokens
        self.latent = sizing(data, "latent_sides", shape)
        self.vit = sizing(data, "vit_sides", shape)
        self.edit_vit = sizing(data, "edit_vit_sides", shape)

    def __call__(self, record: Record, address: dict[str, Any], group: str, choices: Random) -> BagelSample:
        draft = _SampleDraft(record, address, self._tokens)
        match record["kind"]:
            case "captions":
                self._caption(draft, record["texts"], choices)
            case "instruction":
                self._instruction(draft, record["texts"], choices)
            case "messages":
                self._chat(draft, record["texts"], choices)
            case "instruction_list":
                self._edit(draft, record["texts"], choices)
            case "conversations":
                self._conversation(draft, record["texts"], choices)
        return BagelSample(
            image_tensor_list=draft.images,
            text_ids_list=draft.texts,
            sequence_plan=draft.plan,
            num_tokens=draft.patches + sum(map(len, draft.texts)),
            metadata={"dataset_group": group, "source": record["origin"]},
        )

    def _target(self, draft: _SampleDraft, number: int) -> None:
        """Adds an image that the model learns to draw."""
        draft.image(entry("vae_image", loss=True), number, self.latent)

    def _condition(self, draft: _SampleDraft, number: int, droppable: bool = True) -> None:
        """Adds an image that the model is shown: as clean latents, and through the ViT."""
        draft.image(entry("vae_image", droppable=droppable), number, self.latent)
        draft.image(entry("vit_image", droppable=droppable), number, self.edit_vit)

    def _caption(self, draft: _SampleDraft, captions: list[str], choices: Random) -> None:
        draft.text(choices.choice(captions) if captions else " ", droppable=True)
        self._target(draft, 0)

    def _instruction(self, draft: _SampleDraft, wordings: list[str], choices: Random) -> None:
        target = len(draft.record["images"]) - 1
        for reference in range(target):
            self._condition(draft, reference)
        draft.text(choices.choice(wordings), droppable=True)
        self._target(draft, target)

    def _edit(self, draft: _SampleDraft, steps: list[list[str]], choices: Random) -> None:
        """One or two steps of a chain of edits. Half the time, two steps become one with both instructions."""
        first = choices.choice(range(len(steps)))
        last = choices.choice(range(first + 1, min(first + 2, len(steps)) + 1))
        self._condition(draft, first)
        if last == first + 2 and choices.random() < 0.5:
            # The official code never merges the two steps that end on the last image.
            if self._data.official_quirks and last == len(steps):
                last -= 1
            instructions = "".join(f"{choices.choice(step)}. " for step in steps[first:last])
            draft.text(instructions.rstrip(), droppable=True)
            self._target(draft, last)
            return
        for result in range(first + 1, last + 1):
            draft.text(choices.choice(steps[result - 1]), droppable=True)
            self._target(draft, result)
            if result < last:
                self._condition(draft, result)

    def _frames(self, available: int, choices: Random) -> list[int]:
        """Picks one frame from each of several equal stretches of the video."""
        count = min(choices.randint(*self._data.video_frames), available)
        edges = [available * stretch // count for stretch in range(count + 1)]
        return [choices.randrange(start, stop) for start, stop in pairwise(edges)]

    def _video(self, draft: _SampleDraft, frames: list[int]) -> None:
        for place in range(len(frames)):
            draft.image(entry("vit_image"), 0, self.vit, len(frames), frames=frames, frame=place)

    def _chat(self, draft: _SampleDraft, turns: list[ChatTurn], choices: Random) -> None:
        """A chat that draws is laid out as an edit is, and any other as a conversation."""
        stored = draft.record["images"]
        draws = drawn_images(turns) > 0
        # Guidance drops inputs. That would teach a reply in words to ignore its question.
        is_guided = not any(part["type"] == "text" for turn in turns if turn["weight"] for part in turn["content"])
        parts = [(turn, part) for turn in turns for part in turn["content"]]
        numbers = iter(range(len(stored)))
        for place, (turn, part) in enumerate(parts, 1):
            is_trained = bool(turn["weight"])
            if part["type"] == "text":
                draft.text(part["text"], droppable=is_guided and turn["role"] == "user", loss=is_trained)
            elif part["type"] == "video":
                self._video(draft, self._frames(stored[0]["frames"], choices))
            elif not draws:
                draft.image(entry("vit_image"), next(numbers), self.vit, len(stored))
            else:
                number = next(numbers)
                if is_trained:
                    self._target(draft, number)
                if not is_trained or place < len(parts):  # nothing attends to a noised image
                    self._condition(draft, number, is_guided)

    def _conversation(self, draft: _SampleDraft, turns: list[dict[str, str]], choices: Random) -> None:
        stored = draft.record["images"]
        frames = self._frames(stored[0]["frames"], choices) if stored and "frames" in stored[0] else None
        numbers = iter(range(len(stored)))
        for turn in turns:
            opening, *rest = turn["value"].split(VIDEO_MARKER if frames else IMAGE_MARKER)
            if turn["from"] == "gpt" or not rest:
                draft.text(turn["value"], loss=turn["from"] == "gpt")
                continue
            draft.text(opening.strip())
            for piece in rest:
                if frames:
                    self._video(draft, frames)
                else:
                    draft.image(entry("vit_image"), next(numbers), self.vit, len(stored))
                draft.text(piece.strip())
