"""What the `omni` and `vlm` tasks share: rows with media in, text out."""

import json
from abc import abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

from bridge.data.attachments import KINDS, MARKS, Media
from bridge.data.dataset import Dataset
from bridge.data.encoder import Encoder, Sequence
from bridge.data.records import Chat
from bridge.data.rows import BadRowError
from bridge.data.scan import Findings, late_damage_error
from bridge.errors import ConfigError, DataError
from bridge.models.language.task import LanguageTask
from bridge.models.vlm.config import VIDEO_SETTINGS, MediaConfig, MediaDataConfig
from bridge.models.vlm.frames import FrameSampler
from bridge.models.vlm.options import with_sampling_options
from bridge.models.vlm.recognising import saved_video_settings
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.config import ModelConfig
from bridge.training.sampling import Request

_RULES_KEY = "media.rules"
"""Under the first rules, a projector within a tower was frozen with it, Bridge chose a video's frames, and an item's
own settings and some of the processor's did nothing. A run that began so goes on so."""


def _began_earlier(config: MediaConfig) -> bool:
    """Whether the run resumes from a checkpoint that was made under the first rules."""
    if config.output is None:
        return False
    folder = RunFolder(config.output)
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # resuming says what is damaged
        state = json.loads((folder.checkpoint(folder.saved_steps()[-1]) / "state.json").read_bytes())
        return bool(state["identity"].get(_RULES_KEY, 1) == 1)
    return False


@contextmanager
def rereading(origins: list[str]) -> Iterator[None]:
    """Surrounds the decoding of rows of which the index may have read only the headers."""
    try:
        yield
    except BadRowError as error:
        raise late_damage_error(" or ".join(origins), error) from None


def prompt_of(request: Request, encoder: Encoder) -> Sequence:
    """The tokens of a request: its images, videos and recordings, and then its words."""
    media = [Media("image", path) for path in request.images]
    media += [Media("video", path) for path in request.videos]
    media += [Media("audio", path) for path in request.audio]
    try:
        if any(mark in request.prompt for mark in MARKS.values()):
            raise BadRowError("holds a character that Bridge reserves for locating media")
        content = "".join(MARKS[item.kind] for item in media) + request.prompt
        return encoder.media_prompt(Chat([{"role": "user", "content": content}], media=media))
    except BadRowError as error:
        raise ConfigError(f"The prompt {error}.") from None


class MediaTask(LanguageTask):
    """A language task whose rows may have images, videos and recordings."""

    config: MediaConfig
    accepts: ClassVar[frozenset[str]] = frozenset({"images", "videos", "audio"})

    def __init__(self, config: MediaConfig) -> None:
        super().__init__(config)
        self.began_earlier = _began_earlier(config)
        if self.began_earlier:
            config.data = config.data.model_copy(update={"video_sampler": "bridge", "item_settings": False})
        else:
            config.data = with_sampling_options(config.data, config.model.processor_options)

    @property
    @abstractmethod
    def sampler(self) -> FrameSampler:
        """What chooses and decodes a video's frames."""

    def _video_notice(self) -> str:
        data = self.config.data
        frames = f"{data.video_fps:g} frames a second, at most {data.video_max_frames}"
        if data.video_num_frames:
            frames = f"{data.video_num_frames} frames"
        sound = "with its sound" if data.video_sound else "and its sound is not read (data.video_sound=true reads it)"
        notice = f"a video is seen as {frames} spread over its length, {sound}"
        if self.sampler.export_has_limit:
            return notice
        return (
            f"{notice}. The exported processor has no limit: for a video beyond "
            f"{data.video_max_frames / data.video_fps:g} s, give it num_frames={data.video_max_frames} and fps=None"
        )

    def _position_notices(self, dataset: Dataset) -> list[str]:
        notices = super()._position_notices(dataset)
        kinds = {kind for _, index in dataset.indexes for kind in KINDS if index.column(kind).any()}
        needs_media = not (self.began_earlier or self.only_answers)
        if needs_media and not kinds and self.is_streamed:
            return [*notices, "no sampled row has an image, a video or a recording (data.columns.image names a column)"]
        if needs_media and not kinds and not dataset.budget_error():
            seen = "".join(f" {notice}." for notice in dataset.notices() if "not used" in notice)
            raise DataError(
                f"No row has an image, a video or a recording.{seen} Name their column with data.columns.image, "
                "data.columns.video or data.columns.audio. For text alone, use the sft recipe."
            )
        return [*notices, self._video_notice()] if "video" in kinds else notices

    def identity(self) -> dict[str, Any]:
        model = self.config.model
        video = self.config.data.model_dump(include=VIDEO_SETTINGS)
        chosen = {"model.freeze": sorted(set(model.freeze)), "model.processor_options": model.processor_options}
        rules = {_RULES_KEY: 1 if self.began_earlier else 2}
        return rules | chosen | {f"data.{key}": value for key, value in video.items()} | super().identity()

    def data_for_prompts(self, model: Path | None) -> MediaDataConfig:
        """The data settings for sampling: no limit on length, and an export's own template and video settings."""
        changes: dict[str, Any] = {"max_length": 1 << 20}
        if model:
            changes |= {"chat_template": None} | saved_video_settings(ModelConfig(source=str(model)))
        return self.config.data.model_copy(update=changes)

    def write_shards(self, output: Path, rows_per_shard: int | None, changed: Collection[str]) -> Findings:
        from bridge.data.prepare import ROWS_PER_SHARD, prepare

        others = [key for key in changed if not key.startswith("data.") and key != "model.source"]
        if others:
            raise ConfigError(f"{others[0]} has no effect on shards; only data keys do.")
        data = self.config.data.model_dump(include={key.split(".")[1] for key in changed})
        return prepare(MediaDataConfig.model_validate(data), output, rows_per_shard or ROWS_PER_SHARD, with_media=True)
