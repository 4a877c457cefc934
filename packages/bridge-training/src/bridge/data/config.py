"""The `data` section."""

import codecs
import datetime
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from bridge.errors import ConfigError
from bridge.settings import Location, Section, user_path


class SourceConfig(Section):
    """One entry of a list of sources."""

    path: Location
    weight: PositiveFloat | None = None
    split: str | None = None
    subset: str | None = None


type Sources = Location | list[Location | SourceConfig]


class ColumnsConfig(Section):
    """Column names, for rows whose shape is not recognised."""

    prompt: str | None = None
    """The column of the user's text."""
    response: str | None = None
    """The column of the reply."""
    messages: str | None = None
    """The column of a whole chat."""
    text: str | None = None
    """The column of a document."""

    def named(self) -> dict[str, str]:
        return self.model_dump(exclude_none=True)


class DataConfig(Section):
    reads_caption_files: ClassVar[bool] = False
    """Whether `cat.txt` beside `cat.jpg` in a folder is its caption, rather than a document."""

    train: Sources | None = None
    """A source or a list of sources."""
    validation: Sources | None = None
    """The same, without weights."""
    validation_share: float = Field(default=0.0, ge=0, lt=1)
    """Hold out this share of each training source instead."""
    columns: ColumnsConfig = Field(default_factory=ColumnsConfig)
    media_root: Location | None = None
    """The folder from which the rows' paths of images, videos and recordings start; unset, each data file's own."""
    encoding: str | None = None
    """A Python codec name, for text that is not Unicode or Windows-1252."""
    chat_template: Location | None = None
    """A Jinja file, or a name such as `chatml`, in place of the tokenizer's template; exports carry it."""
    template_options: dict[str, Any] = Field(default_factory=dict)
    """Variables for the template, such as `enable_thinking`."""
    template_date: datetime.date | None = None
    """The date that a template prints as today's; unset, the day on which the run started."""
    special_tokens: Literal["text", "keep"] = "text"
    """Whether special-token text in a row, such as `<|box_start|>`, is spelt out as `text` or becomes the token."""
    loss_on: Literal["assistant", "last", "all"] = "assistant"
    """Every reply, the `last` reply, or `all` tokens."""
    max_length: int = Field(default=2048, ge=2)
    """Tokens in the longest sample."""
    overlong: Literal["error", "truncate", "split"] = "error"
    """`truncate` cuts longer rows; `split` turns long documents into several samples."""
    max_bad_rows: NonNegativeInt = 0
    """How many unusable rows may be skipped, over all sources."""
    pack: bool = True
    """`false` gives each row a forward pass of its own."""
    shuffle: bool = True
    """`false` is file order."""
    workers: PositiveInt | None = None
    """Threads that read and tokenise; unset, one per core up to 16."""

    def media_folder(self, own: Path) -> Path:
        """Where the paths start in a data file whose `own` folder is given."""
        if self.media_root is None:
            return own
        root = user_path(self.media_root)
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
        return self


def as_list(sources: Sources | None) -> list[SourceConfig]:
    entries = [sources] if isinstance(sources, str) else sources or []
    return [SourceConfig(path=entry) if isinstance(entry, str) else entry for entry in entries]
