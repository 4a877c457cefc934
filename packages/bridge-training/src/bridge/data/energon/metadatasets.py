"""Energon's metadatasets, of both versions: YAML files that blend datasets, and other metadatasets."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat

from bridge.data.config import SourceConfig
from bridge.data.energon.descriptions import read_description, validated
from bridge.data.energon.prepared import is_prepared
from bridge.data.energon.stores import data_path
from bridge.errors import ConfigError, DataError

MAX_DATASETS = 10_000
MAX_DEPTH = 16
_NO_METADATASET = "is no Energon metadataset"
_UNSUPPORTED = {
    "join": "its joiner is code",
    "aux": "only code can read auxiliary data",
    "subset": "Bridge takes whole shards; name those in a split of their own",
}


class _BlendEntry(BaseModel):
    """A dataset, or a blend of entries."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    path: str | None = Field(default=None, min_length=1)
    blend: list["_BlendEntry"] | None = None
    datasets: list["_BlendEntry"] | None = None
    """What the first version calls a blend."""
    blend_epochized: list["_BlendEntry"] | None = None
    weight: NonNegativeFloat = Field(default=1.0, le=1e18)
    repetitions: NonNegativeFloat = 1
    split_part: str | None = None
    split_config: str | None = None
    dataset_config: str | None = None
    # These are for a task encoder's code and for Energon's own shuffle. They do not change what a sample holds.
    subflavor: Any = None
    subflavors: Any = None
    shuffle_over_epochs_multiplier: Any = None


class _MetadatasetFile(BaseModel):
    splits: dict[str, Any]


def is_metadataset(location: str) -> bool:
    return location.lower().endswith((".yaml", ".yml"))


def _refuse_unsupported(values: Any, path: Path) -> None:
    if not isinstance(values, dict):
        return
    for key, reason in _UNSUPPORTED.items():
        if values.get(key) is not None:
            raise DataError(f"{path} uses `{key}`, which Bridge does not read: {reason}.")
    for key in ("blend", "datasets", "blend_epochized"):
        members = values.get(key)
        for member in members if isinstance(members, list) else ():
            _refuse_unsupported(member, path)


def _scaled[S: SourceConfig](sources: list[S], weight: float, where: object) -> list[S]:
    """With weights that add up to `weight`."""
    if len(sources) > 1 and sources[0].weight is None:
        raise DataError(f"{where}: a blend_epochized counts by rows, so it cannot be given a weight. Make it a blend.")
    shares = [1.0 if source.weight is None else source.weight for source in sources]
    weights = [weight * share / sum(shares) for share in shares]
    return [source.model_copy(update={"weight": own}) for source, own in zip(sources, weights, strict=True)]


def _limited[S](sources: list[S], path: Path) -> list[S]:
    if len(sources) > MAX_DATASETS:
        raise DataError(f"{path} names more than the limit of {MAX_DATASETS:,} datasets.")
    return sources


def _datasets_of_entry[S: SourceConfig](entry: _BlendEntry, base: S, parents: tuple[Path, ...]) -> list[S]:
    """`base` has the split, and any settings that its datasets inherit."""
    path = parents[-1]
    blend = entry.blend or entry.datasets
    if sum(map(bool, (entry.path, blend, entry.blend_epochized))) != 1:
        raise DataError(f"{path}: each entry needs one of path, blend, datasets and blend_epochized.")

    sources: list[S] = []
    for member in blend or ():
        if member.weight:
            own = _scaled(_datasets_of_entry(member, base, parents), member.weight, path)
            sources = _limited(sources + own, path)
    for member in entry.blend_epochized or ():
        if member.repetitions % 1 or member.repetitions > MAX_DATASETS:
            raise DataError(f"{path}: repetitions is a whole number up to {MAX_DATASETS:,}. Use a blend's weights.")
        own = _datasets_of_entry(member, base, parents)
        if own[0].weight is not None:
            raise DataError(f"{path}: a blend has no epoch, so it cannot be a part of a blend_epochized.")
        sources = _limited(sources + own * int(member.repetitions), path)
    if entry.path:
        location = entry.path if "://" in entry.path or entry.path.startswith("/") else str(path.parent / entry.path)
        named = {"split_config": entry.split_config, "dataset_config": entry.dataset_config}
        source = base.model_copy(update=named | {"path": location, "split": entry.split_part or base.split})
        if is_metadataset(location):
            return _datasets_of_file(source, parents)
        has_splits = location.startswith("hf://") or is_prepared(data_path(location))
        return [source if has_splits else source.model_copy(update={"split": None})]
    if not sources:
        raise DataError(f"{path} has a blend in which no dataset counts.")
    return sources


def _datasets_of_file[S: SourceConfig](source: S, parents: tuple[Path, ...]) -> list[S]:
    path = data_path(source.path)
    if len(parents) == MAX_DEPTH:
        raise DataError(f"{parents[0]}: metadatasets include each other, or are nested over {MAX_DEPTH} deep.")
    splits = read_description(_MetadatasetFile, path, _NO_METADATASET).splits
    if source.split not in splits:
        raise DataError(f"{path} has no split {source.split!r}. Its splits are: {', '.join(splits)}.")
    _refuse_unsupported(splits[source.split], path)
    entry = validated(_BlendEntry, splits[source.split], path, _NO_METADATASET)
    return _datasets_of_entry(entry, source, (*parents, path))


def _expanded[S: SourceConfig](source: S, is_alone: bool, validation: bool) -> Iterator[S]:
    split = source.split or ("val" if validation else "train")
    datasets = _datasets_of_file(source.model_copy(update={"split": split, "weight": None}), ())
    if validation:  # it reads every row once
        distinct = {dataset.model_dump_json(exclude={"weight"}): dataset for dataset in datasets}
        yield from (dataset.model_copy(update={"weight": None}) for dataset in distinct.values())
    elif source.weight is not None:
        yield from _scaled(datasets, source.weight, source.path)
    elif datasets[0].weight is not None and not is_alone:
        raise ConfigError(f"data.train: {source.path} mixes its datasets by weight, so give every source a weight.")
    else:
        yield from datasets


def expand_sources[S: SourceConfig](sources: list[S], validation: bool = False) -> list[S]:
    """Puts each metadataset's datasets in its place. They share its weight."""
    expanded: list[S] = []
    for source in sources:
        expanded += _expanded(source, len(sources) == 1, validation) if is_metadataset(source.path) else [source]
    return expanded
