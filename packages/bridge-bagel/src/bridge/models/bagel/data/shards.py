"""`bridge prepare`: rows as Energon shards, from which a rank reads only the bytes of its own images."""

import json
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path

import numpy as np

from bridge.data.rows import BadRowError
from bridge.data.scan import Findings, bad_rows_error
from bridge.data.shard_writing import NumberedSamples, write_dataset
from bridge.data.workers import worker_count
from bridge.errors import ConfigError, DataError
from bridge.models.bagel.config import BagelDataConfig
from bridge.models.bagel.data.files import Fetcher
from bridge.models.bagel.data.index import BagelIndex
from bridge.models.bagel.data.records import Record

ROWS_PER_SHARD = 1000
SETTINGS = (
    "data.train",
    "data.validation",
    "data.encoding",
    "data.max_bad_rows",
    "data.workers",
    "data.media_root",
    "data.decode_media",
)
_GROUP_NAMES = {
    "captions": "t2i_pretrain",
    "instruction": "unified_edit",
    "instruction_list": "unified_edit",
    "conversations": "vlm_sft",
    "messages": "vlm_sft",
}


def _member_name(record: Record, number: int) -> str:
    if "frames" in record["images"][number]:
        return "video"
    if record["kind"] == "instruction":
        return "target" if number == len(record["images"]) - 1 else f"source{number}"
    return "image" if record["kind"] == "captions" else f"image{number}"


def _members(record: Record, fetch: Fetcher) -> dict[str, bytes]:
    """In the layout that Megatron-Bridge reads, with images as they were encoded."""
    kind = record["kind"]
    members = {}
    for number, place in enumerate(record["images"]):
        source = fetch(place)
        members[_member_name(record, number)] = source if isinstance(source, bytes) else source.read_bytes()
    texts = {kind: dict(enumerate(record["texts"])) if kind == "captions" else record["texts"]}
    count = {} if kind in ("captions", "instruction") else {"image_count": len(members.keys() - {"video"})}
    labels = {"dataset_group": _GROUP_NAMES[kind], "source": Path(record["origin"]).name}
    return {"json": json.dumps(labels | texts | count).encode(), **members}


def _samples(indexes: list[BagelIndex]) -> NumberedSamples:
    """The rows of all groups, one after the other."""
    fetch = Fetcher()
    starts = [0, *accumulate(map(len, indexes))]

    def read(number: int) -> dict[str, bytes]:
        group = bisect_right(starts, number) - 1
        record = indexes[group][number - starts[group]]
        try:
            return _members(record, fetch)
        except (BadRowError, OSError) as error:
            indexes[group].discard()
            raise DataError(f"{record['origin']} has changed since it was checked ({error}). Run again.") from None

    return NumberedSamples(read, np.concatenate([index.table.entries["checksum"] for index in indexes]))


def prepare(data: BagelDataConfig, output: Path, rows_per_shard: int | None) -> Findings:
    if any(group.weight is not None or group.mandatory for group in data.groups()):
        raise ConfigError("`weight` and `mandatory` apply when training. Prepare each group on its own, then mix them.")
    splits = {
        split: [BagelIndex(group, data, split == "val", data.max_bad_rows) for group in data.groups(split == "val")]
        for split in ("train", "val")
    }
    findings = Findings()
    for index in splits["train"] + splits["val"]:
        findings.rows += index.summary.rows
        findings.bad_rows += index.summary.bad_rows
        findings.bad_examples += index.summary.bad_examples
        findings.notices += index.notices
    if findings.bad_rows > data.max_bad_rows:
        raise bad_rows_error(findings.bad_examples, data.max_bad_rows)
    samples = {split: _samples(indexes) for split, indexes in splits.items() if indexes}
    write_dataset(output, samples, rows_per_shard or ROWS_PER_SHARD, worker_count(data))
    return findings
