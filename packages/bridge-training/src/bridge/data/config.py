"""The `data` section."""

import codecs
import datetime
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from bridge.data.energon.stores import data_path
from bridge.errors import ConfigError
from bridge.settings import Location, Section, user_path


class SourceConfig(Section):
    """One entry of a list of sources."""

    path: Location
    weight: PositiveFloat | None = None
    split: str | None = None
    subset: str | None = None
    split_config: str | None = None
    """For an Energon dataset, the file in `.nv-meta` that takes the place of `split.yaml`."""
    dataset_config: str | None = None
    """The same for `dataset.yaml`."""


type Sources = Location | list[Location | SourceConfig]


class ColumnsConfig(Section):
    """Column names, for rows whose shape is not recognised."""

    prompt: str | None = None
    """The column with the user's message. Name columns only if Bridge does not recognise your rows."""
    response: str | None = None
    """The column with the assistant's reply."""
    messages: str | None = None
    """The column with a whole chat, as a list of messages."""
    text: str | None = None
    """The column with a plain document."""

    def named(self) -> dict[str, str]:
        return self.model_dump(exclude_none=True)


class DataConfig(Section):
    """Where the rows come from, and how they become tokens."""

    reads_caption_files: ClassVar[bool] = False
    """Whether `cat.txt` beside `cat.jpg` in a folder is its caption, rather than a document."""

    train: Sources | None = None
    """The training data: a file, folder, glob or `hf://owner/name`. A list mixes several, each with an optional
    weight."""
    validation: Sources | None = None
    """Held-out data for the validation loss, given like `data.train` but without weights."""
    validation_share: float = Field(default=0.0, ge=0, lt=1)
    """Hold out this fraction of each training source for validation, in place of `data.validation`."""
    columns: ColumnsConfig = Field(default_factory=ColumnsConfig)
    media_root: Location | None = None
    """The folder that the rows' image, video and audio paths are relative to. Default: the data file's folder."""
    encoding: str | None = None
    """The files' text encoding, such as `shift_jis`. Unicode and Windows-1252 are recognised without it."""
    chat_template: Location | None = None
    """A chat template to use in place of the tokenizer's: a Jinja file, or a name such as `chatml`. The exported model
    keeps it."""
    template_options: dict[str, Any] = Field(default_factory=dict)
    """Variables to pass to the chat template, such as `{enable_thinking: false}`."""
    template_date: datetime.date | None = None
    """The date for chat templates that print today's date. Default: the day on which the run started."""
    special_tokens: Literal["text", "keep"] = "text"
    """What to do when a row's text spells a special token, such as `<|box_start|>`: treat it as ordinary `text`, or
    `keep` it as that token."""
    loss_on: Literal["assistant", "last", "all"] = "assistant"
    """Which tokens are trained on: every `assistant` reply, only the `last` reply, or `all` tokens."""
    max_length: int = Field(default=2048, ge=2)
    """The longest sample allowed, in tokens."""
    overlong: Literal["error", "truncate", "split"] = "error"
    """What to do with a row longer than `data.max_length`: stop with an `error`, `truncate` it, or `split` a document
    into several samples."""
    max_bad_rows: NonNegativeInt = 0
    """Skip up to this many unusable rows, counted over all sources, before stopping with an error."""
    pack: bool = True
    """Sequence packing: join several rows into one forward pass, without padding. `false` runs each row alone."""
    shuffle: bool = True
    """Shuffle the rows. `false` reads them in the order of the files."""
    workers: PositiveInt | None = None
    """Processes on each rank that index and load data. Unset, the rank's share of the cores; a stream reads with 2."""
    decode_media: bool = False
    """Decode every image and video while indexing, so that damage shows before step 1. `false` reads their headers."""
    stream: bool = False
    """Read the training rows as the run goes, with no pass over them before step 1. Needs `train.steps`."""
    shuffle_buffer: int = Field(default=1024, ge=1, le=1 << 20)
    """How many rows of a source a stream holds and shuffles at a time."""
    readers: int = Field(default=16, ge=1, le=4096)
    """Into how many shares a stream divides a large source. Raise it to the number of workers on all ranks together."""

    def media_folder(self, own: Path) -> Path:
        """Where the paths start in a data file whose `own` folder is given."""
        if self.media_root is None:
            return own
        root = data_path(self.media_root) if self.stream else user_path(self.media_root)
        if not root.is_dir():
            raise ConfigError(f"data.media_root: {root} is not a folder.")
        return root

    @property
    def reads_item_settings(self) -> bool:
        """Whether a row's excerpts and sizes of media apply."""
        return True

    @field_validator("train", "validation")
    @classmethod
    def _all_or_none_weighted(cls, sources: Sources | None) -> Sources | None:
        if sources == []:
            raise ValueError("the list of sources is empty")
        if len({source.weight is None for source in as_list(sources)}) > 1:
            raise ValueError("give every source a weight, or none")
        return sources

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        if encoding is not None:
            try:
                "".encode(codecs.lookup(encoding).name)
            except LookupError:
                raise ValueError(f"{encoding!r} is not a text encoding") from None
        return encoding

    @model_validator(mode="after")
    def _one_kind_of_validation(self) -> Self:
        if self.validation is not None and self.validation_share:
            raise ValueError("set data.validation or data.validation_share, not both")
        if any(source.weight for source in as_list(self.validation)):
            raise ValueError("validation reads every row once, so data.validation takes no weights")
        if self.stream and self.validation_share:
            raise ValueError("a stream does not count its rows, so set data.validation and no data.validation_share")
        return self


def as_list(sources: Sources | None) -> list[SourceConfig]:
    entries = [sources] if isinstance(sources, str) else sources or []
    return [SourceConfig(path=entry) if isinstance(entry, str) else entry for entry in entries]
