"""What the `omni` and `vlm` tasks share: rows with media in, text out."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from bridge.data.attachments import MARKS, Media
from bridge.data.dataset import Dataset
from bridge.data.encoder import Encoder, Sequence
from bridge.data.records import Chat
from bridge.data.rows import BadRowError
from bridge.data.scan import Findings
from bridge.errors import ConfigError, DataError
from bridge.models.language.task import LanguageTask
from bridge.models.vlm.config import VIDEO_SETTINGS, MediaConfig, MediaDataConfig
from bridge.training.sampling import Request


@contextmanager
def rereading(origins: list[str]) -> Iterator[None]:
    """Surrounds the decoding of rows that were sound when they were indexed."""
    try:
        yield
    except BadRowError as error:
        raise DataError(
            f"{' or '.join(origins)} has changed since the run began: it {error}. Start it again."
        ) from None


def prompt_of(request: Request, encoder: Encoder) -> Sequence:
    """The request's images, videos and recordings, and then its words."""
    media = [Media("image", path) for path in request.images]
    media += [Media("video", path) for path in request.videos] + [Media("audio", path) for path in request.audio]
    try:
        if any(mark in request.prompt for mark in MARKS.values()):
            raise BadRowError("holds a character that Bridge reserves for locating media")
        content = "".join(MARKS[item.kind] for item in media) + request.prompt
        return encoder.media_prompt(Chat([{"role": "user", "content": content}], media=media))
    except BadRowError as error:
        raise ConfigError(f"The prompt {error}.") from None


class MediaTask(LanguageTask):
    config: MediaConfig
    accepts: ClassVar[frozenset[str]] = frozenset({"images", "videos", "audio"})

    def _position_notices(self, dataset: Dataset) -> list[str]:
        data, notices = self.config.data, super()._position_notices(dataset)
        if any(index.column("video").any() for _, index in dataset.indexes):
            frames = f"{data.video_fps:g} frames a second, at most {data.video_max_frames} spread over its length"
            notices.append(f"a video is seen as {frames}, and its sound is not read")
        return notices

    def identity(self) -> dict[str, Any]:
        model, video = self.config.model, self.config.data.model_dump(include=VIDEO_SETTINGS)
        chosen = {"model.freeze": sorted(set(model.freeze)), "model.processor_options": model.processor_options}
        return chosen | {f"data.{key}": value for key, value in video.items()} | super().identity()

    def data_for_prompts(self, model: Path | None) -> MediaDataConfig:
        """Only the model limits a prompt's length, and an export carries the template that it was trained with."""
        return self.config.data.model_copy(update={"max_length": 1 << 20} | ({"chat_template": None} if model else {}))

    def write_shards(self, output: Path, rows_per_shard: int | None, changed: Collection[str]) -> Findings:
        from bridge.data.prepare import ROWS_PER_SHARD, prepare

        if others := [key for key in changed if not key.startswith("data.") and key != "model.source"]:
            raise ConfigError(f"{others[0]} has no effect on shards; only data keys do.")
        data = self.config.data.model_dump(include={key.split(".")[1] for key in changed})
        return prepare(MediaDataConfig.model_validate(data), output, rows_per_shard or ROWS_PER_SHARD, with_media=True)
