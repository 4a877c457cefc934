"""Finds the rows that a `DatasetParams` names: a registered class, a list, files, or the Hub."""

import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from numbers import Number
from pathlib import Path
from typing import Any, Literal

from bridge.builders.configs import DatasetParams
from bridge.builders.data.shapes import COMMON_OPTIONS, KNOWN, KNOWN_FOR_GRPO, TEXT_FORMATS, TEXT_OPTIONS, Known, shaped
from bridge.builders.errors import DatasetError
from bridge.builders.registry import REGISTRY
from bridge.data.config import ColumnsConfig, SourceConfig
from bridge.data.energon.prepared import is_prepared
from bridge.data.energon.stores import SCHEMES, data_path
from bridge.data.formats.columnar import BATCH_ROWS, table_rows
from bridge.data.records import Chat, Document, recognise
from bridge.data.rows import BadRowError, ReadOptions, Row, origin_of
from bridge.data.sources import HUB_PREFIX, HubSplit, Part, find_parts
from bridge.errors import did_you_mean
from bridge.settings import user_path
from bridge.training.console import say

type Kind = Literal["chat", "document", "pair", "tokens", "other"]

_SLICED = re.compile(r"(?P<name>[\w.-]*)(\[(?P<start>-?\d+%?)?:(?P<stop>-?\d+%?)?\])?")


def items_of(dataset: Any) -> Iterable[Any]:
    """A map-style data set need not raise `IndexError` past its end."""
    return dataset if hasattr(dataset, "__iter__") else (dataset[place] for place in range(len(dataset)))


class Objects:
    """Rows in memory, or made on demand. Nothing tells when they change, so their index is never reused."""

    def __init__(self, name: str, dataset: Any) -> None:
        self.dataset = dataset
        self.place = f"{name}, row"
        self.identity = uuid.uuid4().hex
        self.folder = Path()

    def rows(self, options: ReadOptions) -> Iterator[Row]:
        if hasattr(self.dataset, "with_format") and _holds_images(self.dataset):  # as bytes, not decoded
            return table_rows(self.dataset.with_format("arrow").iter(BATCH_ROWS), self.place)
        items = (dict(item) if isinstance(item, Mapping) else item for item in items_of(self.dataset))
        return (Row(number, item) for number, item in enumerate(items, 1))


def _holds_images(dataset: Any) -> bool:
    return "Image(" in repr(dataset.features)


@dataclass(frozen=True)
class Derived:
    """A part made from another, whose rows keep their places."""

    part: Part

    @property
    def place(self) -> str:
        return self.part.place

    @property
    def folder(self) -> Path:
        return self.part.folder


@dataclass(frozen=True)
class View(Derived):
    """A stretch of another part's rows, each brought to a known shape."""

    known: Known | None
    options: Mapping[str, Any]
    described: Any
    start: int = 0
    stop: int | None = None

    @property
    def identity(self) -> Any:
        return [self.part.identity, self.described, self.start, self.stop]

    def rows(self, options: ReadOptions) -> Iterator[Row]:
        for number, value in islice(self.part.rows(options), self.start, self.stop):
            try:
                yield Row(number, shaped(value, self.known, self.options) if isinstance(value, dict) else value)
            except BadRowError as error:
                yield Row(number, error)


@dataclass
class Opened:
    params: DatasetParams
    parts: list[Part]
    notices: list[str] = field(default_factory=list)
    known: Known | None = None
    registered: Any = None
    """What a user's class returned."""
    is_passing: bool = False
    """Its index will never be found again."""

    @property
    def name(self) -> str:
        return self.params.dataset_path or self.params.dataset_name

    @cached_property
    def kind(self) -> Kind:
        """Of the first row that is of any."""
        rows = (row for part in self.parts for row in part.rows(ReadOptions()))
        kinds = (_kind_of(row.value) for row in islice(rows, BATCH_ROWS))
        return next((kind for kind in kinds if kind != "other"), "other")

    def values(self) -> Iterator[Any]:
        for part in self.parts:
            for number, value in part.rows(ReadOptions()):
                if isinstance(value, BadRowError):
                    raise DatasetError(f"{origin_of(part.place, number)}: {value}.")
                yield value


def _kind_of(value: Any) -> Kind:
    if isinstance(value, dict) and "input_ids" in value:
        return "tokens"
    if isinstance(value, dict) and {"chosen", "rejected"} <= value.keys():
        return "pair"
    if isinstance(value, dict) and {"prompt", "completion", "label"} <= value.keys():  # for KTO
        return "other"
    try:
        record, _ = recognise(value, ColumnsConfig(), Path())
    except (BadRowError, ValueError, RuntimeError):  # the last two from asking an array whether it is true
        return "other"
    if isinstance(record, Chat):
        return "chat"
    return "document" if isinstance(record, Document) else "pair"


def count_option(params: DatasetParams, name: str, least: int = 1) -> int | None:
    value = params.dataset_kwargs.get(name)
    if value is not None and (type(value) is not int or value < least):
        raise DatasetError(f"{params.dataset_name}: dataset_kwargs.{name} is {value!r}, not a count from {least}.")
    return value


def _stretches(parts: list[Part], start: int, stop: int | None) -> Iterator[tuple[Part, int, int | None]]:
    """Each part's share of one stretch of all their rows."""
    for part in parts:
        if (start, stop) == (0, None) or part is parts[-1]:
            yield part, start, stop
        elif stop != 0:
            size = sum(1 for _ in islice(part.rows(ReadOptions()), stop))
            if start < size:
                yield part, start, stop
            start = max(start - size, 0)
            stop = None if stop is None else stop - size


def _row_at(edge: str | None, total: int) -> int | None:
    """One end of a slice, which may be a percentage."""
    if edge is None:
        return None
    return round(int(edge.removesuffix("%")) * total / 100) if edge.endswith("%") else int(edge)


def _slice_of(params: DatasetParams, parts: list[Part]) -> tuple[int, int | None]:
    """Of local rows. `datasets` slices its own."""
    match = _SLICED.fullmatch(params.split.replace(" ", ""))
    if not match:
        raise DatasetError(f"{params.dataset_name}: split is {params.split!r}. Write train or train[START:STOP].")
    if not (match["start"] or match["stop"]):
        return 0, None
    total = sum(1 for part in parts for _ in part.rows(ReadOptions()))
    start, stop, _ = slice(_row_at(match["start"], total), _row_at(match["stop"], total)).indices(total)
    return start, max(start, stop)


def _files(params: DatasetParams, location: str, notices: list[str], in_place: bool) -> list[Part]:
    path = data_path(location)
    split = params.split.partition("[")[0]
    if (path / "dataset_dict.json").is_file():
        if not (path / split).is_dir():
            advice = did_you_mean(split, (entry.name for entry in path.iterdir() if entry.is_dir()))
            raise DatasetError(f"{path} has no split {split}. {advice}")
        path = path / split
        split = "train"
    has_splits = is_prepared(path)
    if params.subset or (split != "train" and not has_splits):
        notices.append(f"{location} has no subsets or named splits, so it is read as one")
    source = SourceConfig(path=str(path), split=split if has_splits else None)
    return find_parts(source, validation=False, notices=notices, streamed=in_place)


def _hub(params: DatasetParams, name: str, streams: bool, options: Mapping[str, Any]) -> Objects:
    import datasets

    try:
        loaded = datasets.load_dataset(name, params.subset, split=params.split, streaming=streams, **options)
    except Exception as error:  # datasets has no common base for its errors
        raise DatasetError(
            f"dataset_name: {name} is no file and is not registered. From the Hub: {error.__cause__ or error}"
        ) from None
    part = Objects(f"{name} ({params.split})", loaded)
    part.identity = part.identity if streams else loaded._fingerprint
    return part


def _registered(params: DatasetParams, kind: Callable[..., Any], tokenizer: Any) -> Opened:
    names = ("dataset_name", "dataset_path", "split", "subset", "trust_remote_code")
    dataset = kind(**{name: getattr(params, name) for name in names}, tokenizer=tokenizer, **params.dataset_kwargs)
    dataset = dataset.to_hf() if hasattr(dataset, "to_hf") else dataset
    if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__"):
        dataset = list(islice(dataset, None if params.shuffle else params.sample_count))
    return Opened(params, [Objects(params.dataset_name, dataset)], registered=dataset, is_passing=True)


def _rows_needed(params: DatasetParams, streams: bool, spare: int) -> int | None:
    """How many of the first rows a sample is drawn from, where that is not all of them."""
    limits = [count_option(params, "limit")]
    if params.sample_count is not None and (streams or not params.shuffle):
        shuffled_with = params.shuffle_buffer_size if params.shuffle else 0
        limits.append(max(params.sample_count, 1) + spare + shuffled_with)
    return min(filter(None, limits), default=None)


def _check_text_options(name: str, options: Mapping[str, Any]) -> None:
    for key in sorted(options.keys() & TEXT_OPTIONS):
        if not isinstance(options[key], str | None):
            raise DatasetError(f"{name}: dataset_kwargs.{key} is {options[key]!r}, but should be a name.")
    if options.get("format") not in (None, *TEXT_FORMATS):
        raise DatasetError(f"{name}: dataset_kwargs.format is {options['format']!r}. Choose from: oumi, alpaca.")


def open_dataset(
    params: DatasetParams,
    tokenizer: Any,
    streams: bool = False,
    spare: int = 0,
    for_grpo: bool = False,
    in_place: bool = False,
) -> Opened:
    """`spare` is how many rows may turn out to be bad. `in_place` is for a run that streams, and downloads nothing."""
    params.finalize_and_validate()
    kind = REGISTRY.get_dataset(params.dataset_name, params.subset)
    if kind:
        return _registered(params, kind, tokenizer)
    name = params.dataset_name
    options = params.dataset_kwargs
    known = (KNOWN | KNOWN_FOR_GRPO if for_grpo else KNOWN).get(name.lower())
    opened = Opened(params, [], known=known)
    needed = _rows_needed(params, streams, spare)
    location = params.dataset_path or (name if known is None and _is_local(name) else None)
    own = COMMON_OPTIONS | (known.options if known else set())
    others = {key: value for key, value in options.items() if key not in own}
    if others and (known or location or "data" in options):
        raise DatasetError(f"{name} takes no dataset_kwargs.{min(others)}. {did_you_mean(min(others), own)}")
    _check_text_options(name, options)

    is_on_hub = known is None or known.is_on_hub or "hf_dataset_path" in options
    if options.get("data") is not None:
        if location or isinstance(options["data"], str | Mapping | Number):
            raise DatasetError(f"{name}: give either dataset_path, or a list of rows as dataset_kwargs.data.")
        parts = list[Part]([Objects(name, options["data"])])
        opened.is_passing = True
    elif location:
        parts = _files(params, location, opened.notices, in_place)
    elif is_on_hub and in_place:
        hub_name = options.get("hf_dataset_path", name).removeprefix(HUB_PREFIX)
        parts = [HubSplit(hub_name, params.subset, params.split, streamed=True, **others)]
    elif is_on_hub:
        opened.is_passing = streams and needed is not None and "[" not in params.split
        if streams and not opened.is_passing:  # said at once, since the download may take hours
            say(f"Note: {name} is downloaded whole. To stream only its start, set sample_count and give no slice")
        parts = [_hub(params, options.get("hf_dataset_path", name).removeprefix(HUB_PREFIX), opened.is_passing, others)]
    else:
        raise DatasetError(f"{name} needs dataset_path, or its rows as dataset_kwargs.data.")

    start, stop = _slice_of(params, parts) if location or options.get("data") is not None else (0, None)
    stop = min((edge for edge in (stop, needed and start + needed) if edge is not None), default=None)
    described = name.lower(), repr(sorted((key, value) for key, value in options.items() if key != "data")), for_grpo
    stretches = _stretches(parts, start, stop)
    return replace(opened, parts=[View(part, known, options, described, *edges) for part, *edges in stretches])  # type: ignore[arg-type]


def _is_local(name: str) -> bool:
    """A folder named like one of `datasets`' loaders does not hide it."""
    is_pattern = "*" in name or "{" in name
    is_there = user_path(name).exists() and name not in ("json", "csv", "text", "parquet")
    return is_there or is_pattern or name.startswith(SCHEMES)
