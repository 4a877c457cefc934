"""Writes a source as an Energon dataset: tar files of one JSON record per sample."""

import contextlib
import io
import json
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from itertools import chain, count, islice
from pathlib import Path

from bridge.data.config import DataConfig, as_list
from bridge.data.formats.shards import ENERGON_FOLDER, MANIFEST, SHARD_FORMAT
from bridge.data.records import Record, as_row
from bridge.data.rows import BadRowError
from bridge.data.scan import Findings, scan, worker_count
from bridge.data.sources import find_parts
from bridge.errors import ConfigError, DataError

ROWS_PER_SHARD = 10_000
_USED_SETTINGS = {"train", "validation", "columns", "encoding", "max_bad_rows", "workers"}


def _as_json(record: Record) -> bytes:
    try:
        return json.dumps(as_row(record), ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise BadRowError("holds invalid Unicode: stray bytes or half a surrogate pair") from None


def _write_shards(folder: Path, split: str, samples: Iterator[bytes], rows_per_shard: int) -> list[str]:
    names: list[str] = []
    keys = count()
    for first in samples:
        names.append(f"{split}-{len(names):06d}.tar")
        with tarfile.open(folder / names[-1], "w") as archive:
            for sample in chain([first], islice(samples, rows_per_shard - 1)):
                member = tarfile.TarInfo(f"{split}-{next(keys):012d}.json")
                member.size = len(sample)
                archive.addfile(member, io.BytesIO(sample))
    return names


def _write_metadata(folder: Path, shards: list[str], workers: int) -> None:
    from megatron.energon.flavors import BaseWebdatasetFactory

    splits = [("train", r"train-.*"), ("val", r"val-.*")]
    splits = [(name, pattern) for name, pattern in splits if any(shard.startswith(name) for shard in shards)]
    with contextlib.redirect_stdout(io.StringIO()):
        BaseWebdatasetFactory.prepare_dataset(folder, shards, split_parts_patterns=splits, workers=workers)
    (folder / ENERGON_FOLDER / "dataset.yaml").write_text("__module__: megatron.energon\n__class__: CrudeWebdataset\n")
    (folder / ENERGON_FOLDER / MANIFEST).write_text(json.dumps({"format": SHARD_FORMAT}))


def prepare(config: DataConfig, output: Path, rows_per_shard: int = ROWS_PER_SHARD) -> Findings:
    """Shards `config.train` and `config.validation`. `output` appears only once it is complete."""
    if unused := config.model_dump(exclude_defaults=True).keys() - _USED_SETTINGS:
        raise ConfigError(f"data.{min(unused)} applies when training: shards hold text, not tokens.")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise DataError(f"{output} already exists. Choose a new folder.")
    findings = Findings()
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{output.name}.partial-", dir=output.parent))
    except OSError as error:
        raise DataError(f"Cannot write {output}: {error}.") from None
    try:
        (folder := scratch.resolve() / "dataset").mkdir()
        shards: list[str] = []
        for split, sources in (("train", as_list(config.train)), ("val", as_list(config.validation))):
            if any(source.weight for source in sources):
                raise ConfigError("Weights apply when training. Prepare each source on its own, then mix them.")
            parts = [p for s in sources for p in find_parts(s, validation=split == "val", notices=findings.notices)]
            samples = (sample for *_, sample in scan(parts, config, _as_json, findings, config.max_bad_rows))
            written = _write_shards(folder, split, samples, rows_per_shard)
            if sources and not written:
                raise DataError(f"{sources[0].path} has no usable row.")
            shards += written
        _write_metadata(folder, shards, min(worker_count(config), len(shards)))
        folder.rename(output)
    except OSError as error:
        raise DataError(f"Cannot write {output}: {error}.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return findings
