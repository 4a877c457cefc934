"""A folder that `energon prepare` or `bridge prepare` has described in `.nv-meta`."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from bridge.data.config import SourceConfig
from bridge.data.energon.descriptions import expand_braces, read_description
from bridge.data.energon.rules import MappedField, ShardRules
from bridge.data.formats.shard_checksums import ENERGON_FOLDER, require_all_named, verify
from bridge.data.formats.shards import MANIFEST, SHARD_FORMAT
from bridge.errors import DataError, some_of

_NO_DATASET = "does not describe an Energon dataset; prepare it again"
_QUESTION_TYPES = ("VQASample", "VidQASample", "VQAWebdataset", "VidQAWebdataset")
_QUESTION_COLUMNS = {"context": "prompt", "answers": "completion"}


class _Manifest(BaseModel):
    format: Any


class _SplitFile(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    split_parts: dict[str, list[str]]
    exclude: list[str] | None = None


class _NamedClass(BaseModel):
    name: str | None = Field(default=None, alias="__class__")


class _DatasetFile(_NamedClass):
    sample_type: _NamedClass = Field(default_factory=_NamedClass)
    field_map: dict[str, str] | None = None
    sample_loader: Any = None


def is_prepared(path: Path) -> bool:
    return (path / ENERGON_FOLDER).is_dir()


def _require_known_format(folder: Path) -> None:
    verify(folder, f"{ENERGON_FOLDER}/{MANIFEST}")
    manifest = folder / ENERGON_FOLDER / MANIFEST
    version = read_description(_Manifest, manifest, _NO_DATASET).format if manifest.exists() else SHARD_FORMAT
    if version != SHARD_FORMAT:
        raise DataError(f"{folder} has shard format {version}; this Bridge reads {SHARD_FORMAT}. Upgrade Bridge.")


def _field_map(folder: Path, source: SourceConfig, notices: list[str]) -> tuple[MappedField, ...]:
    path = folder / ENERGON_FOLDER / (source.dataset_config or "dataset.yaml")
    if source.dataset_config is None and not path.exists():
        return ()
    described = read_description(_DatasetFile, path, _NO_DATASET)
    if described.sample_loader:
        notices.append(f"{path}: its sample_loader is code, and is not run. The members are read as they are")
    is_question = (described.sample_type.name or described.name) in _QUESTION_TYPES
    columns = _QUESTION_COLUMNS if is_question else {}
    fields = dict(described.field_map or {})
    if is_question and "answers" in fields:  # a text, or a list whose first is taken
        choices = [choice.strip() for choice in fields["answers"].split(",")]
        fields["answers"] = ",".join(f"{choice}[0],{choice}" for choice in choices)
    try:
        return tuple(MappedField.parse(columns.get(name, name), spelling) for name, spelling in fields.items())
    except ValueError as error:
        raise DataError(f"{path}: in its field_map, {error}.") from None


def _split_path(folder: Path, source: SourceConfig) -> Path:
    path = folder / ENERGON_FOLDER / (source.split_config or "split.yaml")
    as_json = path.with_suffix(".json")
    return as_json if source.split_config is None and not path.exists() and as_json.exists() else path


def _excluded_samples(names: set[str], folder: Path, listing: Path) -> dict[str, set[str]]:
    """The keys by shard, of those `names` that are `SHARD/KEY`."""
    keys = defaultdict(set)
    unknown = []
    for name in sorted(names):
        shard, is_sample, key = name.partition(".tar/")
        if is_sample:
            keys[f"{shard}.tar"].add(key)
        elif not (folder / name).is_file():
            unknown.append(name)
    unknown += [shard for shard in keys if not (folder / shard).is_file()]
    if unknown:
        raise DataError(
            f"{listing} excludes {some_of(unknown)}, which is no shard of the dataset. "
            "Write a shard as NAME.tar, and a sample as NAME.tar/KEY."
        )
    return keys


def prepared_shards(folder: Path, source: SourceConfig, split: str, notices: list[str]) -> dict[Path, ShardRules]:
    """The tar files of one split, in order."""
    listing = _split_path(folder, source)
    described = read_description(_SplitFile, listing, _NO_DATASET)
    _require_known_format(folder)
    splits = {name: expand_braces(patterns, listing) for name, patterns in described.split_parts.items()}
    excluded = set(expand_braces(described.exclude or (), listing))
    excluded_samples = _excluded_samples(excluded.difference(*splits.values()), folder, listing)
    if source.split_config is None:
        require_all_named(folder, excluded.union(*splits.values()))

    names = [name for name in splits.get(split, ()) if name not in excluded]
    if not names:
        filled = ", ".join(name for name, shards in splits.items() if shards)
        raise DataError(f"{folder} has no shards in the split {split!r}. Its splits are: {filled}.")
    outside = [name for name in names if name.startswith("/") or ".." in name.split("/")]
    if outside:
        raise DataError(f"{listing} names {some_of(outside)}, outside the dataset. A metadataset joins folders.")
    if len(set(names)) < len(names):
        raise DataError(f"{listing} names a shard twice in the split {split!r}. Give a source a weight to repeat it.")
    field_map = _field_map(folder, source, notices)
    return {folder / name: ShardRules(field_map, frozenset(excluded_samples.get(name, ()))) for name in names}
