"""`bridge prepare`: clips and captions to latent shards. Every header is checked before anything is encoded."""

import hashlib
import json
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from torch import Tensor

from bridge.data.config import as_list
from bridge.data.progress import with_progress
from bridge.data.rows import BadRowError
from bridge.data.scan import Findings
from bridge.data.shard_writing import remove_leftovers, require_new, unfinished_dataset, write_metadata
from bridge.data.sources import expand_sources
from bridge.data.workers import worker_count
from bridge.diffusion.config import DiffusionDataConfig
from bridge.diffusion.data.buckets import DEFAULT_FRAMES, Buckets, Cut, read_pixels
from bridge.diffusion.data.examples import Clip, Conditions
from bridge.diffusion.data.listing import Listed, list_clips
from bridge.diffusion.data.shards import LATENT_FORMAT, check_values, write_members
from bridge.diffusion.data.staging import Staging
from bridge.diffusion.source import PipelineSource
from bridge.errors import ConfigError, DataError, some_of
from bridge.training.runtime import hardware

ROWS_PER_SHARD = 256
_NAMED_BAD_ROWS = 20
_MOST_WAITING_WRITES = 64
_MOST_CLIPS_AHEAD = 8
"""Unless `data.workers` asks for more. A decoded clip may take hundreds of megabytes."""


@dataclass(frozen=True)
class _Job:
    key: str
    row: Listed
    cuts: list[Cut]
    """Of the clip, and then of each reference."""

    @property
    def cut(self) -> Cut:
        return self.cuts[0]


def _files_of(row: Listed) -> list[Path]:
    return [row.path, *row.references]


def _read(job: _Job) -> list[Tensor]:
    return list(map(read_pixels, _files_of(job.row), job.cuts))


def _read_ahead(jobs: list[_Job], pool: ThreadPoolExecutor, ahead: int) -> Iterator[Future[list[Tensor]]]:
    """Each job's pixels in turn. Those of the next few are being decoded meanwhile."""
    reads: deque[Future[list[Tensor]]] = deque()
    for job in jobs:
        reads.append(pool.submit(_read, job))
        if len(reads) > ahead:
            yield reads.popleft()
    while reads:
        yield reads.popleft()


class _Preparation:
    def __init__(self, source: PipelineSource, config: DiffusionDataConfig) -> None:
        self.source = source
        self.config = config
        self.findings = Findings()
        kind = source.kind
        stride = source.autoencoder.frame_stride
        if not kind.makes_video and (config.frames or config.fps):
            raise ConfigError("data.frames and data.fps are for video, and this model trains on images.")
        self.edits = kind.pictures[-1] > 0 and not kind.makes_video
        self._needs_first_frame = kind.makes_video and 0 not in kind.pictures
        if not self.edits and (config.references or config.columns.references):
            raise ConfigError(f"Reference pictures are for a model that edits images, and this is {kind.name}.")
        extra = (config.frames - 1) % stride if config.frames else 0
        if config.frames and extra:
            raise ConfigError(
                f"data.frames must be 1 more than a multiple of {stride}, such as {config.frames - extra}."
            )
        frames = (config.frames or DEFAULT_FRAMES) if kind.makes_video else None
        resolution = config.resolution or kind.resolution
        self.buckets = Buckets(resolution, config.aspect_ratios, source.pixels_per_patch, frames, stride, config.fps)
        self._remarks: Counter[str] = Counter()
        self._occurrences: Counter[str] = Counter()

    def check_budget(self) -> None:
        found = self.findings
        budget = self.config.max_bad_rows
        if found.bad_rows > budget:
            named = found.bad_examples[:_NAMED_BAD_ROWS]
            rest = [f"and {found.bad_rows - len(named):,} more"] * (found.bad_rows > len(named))
            raise DataError(
                f"{found.bad_rows:,} of {found.rows:,} clips cannot be used. Mend or remove them, or raise "
                f"data.max_bad_rows from {budget} to skip them." + "".join(f"\n  {line}" for line in named + rest)
            )

    def _probe(self, row: Listed) -> list[Cut] | BadRowError:
        cuts = []
        for path in _files_of(row):
            try:
                cuts.append(self.buckets.cut_for(path))
            except BadRowError as error:
                return BadRowError(f"has a reference, {path}, that {error}") if cuts else error
        return cuts

    def _check_caption(self, caption: str) -> None:
        captions = self.source.captions
        remarks = self._remarks
        tokens = captions.tokens(caption)
        if len(tokens) > captions.length:
            if self.config.overlong == "error":
                raise BadRowError(
                    f"has a caption of {len(tokens):,} tokens, more than model.text_length={captions.length} "
                    "(shorten it, or set data.overlong=truncate)"
                )
            remarks[f"captions were cut to {captions.length} tokens"] += 1
        remarks.update(captions.remarks(caption))

    def _key(self, row: Listed, cuts: list[Cut]) -> str:
        captions = self.source.captions
        encoders = self.source.kind.name, self.source.frozen_identity(), captions.length, str(captions.dtype)
        files = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in _files_of(row)]
        described = LATENT_FORMAT, encoders, files, row.caption, list(map(vars, cuts))
        digest = hashlib.sha256(json.dumps(described).encode()).hexdigest()[:24]
        self._occurrences[digest] += 1  # a table may list a row twice
        return f"{digest}-{self._occurrences[digest]}"

    def _check_pictures(self, row: Listed, cut: Cut) -> None:
        if self._needs_first_frame and cut.frame_count == 1:
            raise BadRowError("has a single frame, so a model that is given the first has nothing to learn from it")
        problem = self.source.kind.picture_problem(len(row.references)) if self.edits else None
        if problem:
            raise BadRowError(
                f"has {len(row.references)} reference pictures, and {problem} (name them in a column called source, "
                "or set data.references=FOLDER)"
            )

    def _job(self, row: Listed, cuts: list[Cut] | BadRowError) -> _Job:
        if isinstance(cuts, BadRowError):
            raise cuts
        cut = cuts[0]
        self._check_pictures(row, cut)
        tokens = self.buckets.tokens(cut)
        if tokens > self.config.max_length:
            raise BadRowError(
                f"would have {tokens:,} tokens, more than data.max_length={self.config.max_length} "
                "(raise it, or lower data.resolution or data.frames)"
            )
        self._check_caption(row.caption)
        self._remarks["clips lost their last frames, to data.frames or to a valid count"] += cut.frames_left_out > 0
        is_slow = bool(cut.fps and self.config.fps and cut.fps < 0.99 * self.config.fps)
        self._remarks["clips are slower than data.fps, and keep their own rate"] += is_slow
        self._remarks["clips were cropped to fit a bucket"] += cut.scaled != (cut.width, cut.height)
        self._remarks["clips have no caption of their own, and got the default one"] += not row.has_own_caption
        self._remarks["images have reference pictures"] += bool(row.references)
        return _Job(self._key(row, cuts), row, cuts)

    def plan(self, rows: list[Listed]) -> list[_Job]:
        jobs = []
        with ThreadPoolExecutor(worker_count(self.config)) as pool:
            cuts = with_progress(pool.map(self._probe, rows), "Checking", len(rows))
            for row, cut in zip(rows, cuts, strict=True):
                try:
                    jobs.append(self._job(row, cut))
                except BadRowError as error:
                    self.findings.refuse(f"{row.origin}: {error}")
        return jobs

    def _encode(self, job: _Job, files: list[Tensor]) -> Clip:
        source = self.source
        cut = job.cut
        metadata = {"file": job.row.path.name, "caption": job.row.caption, "width": cut.width, "height": cut.height}
        metadata |= {"frames": cut.frame_count, "fps": cut.fps, "encoders": source.frozen_identity()}
        pixels, *references = files
        pictures = [pixels[:, :1]] if self._needs_first_frame else references
        conditions = source.family.condition(source, pictures, cut.frame_count) if pictures else Conditions()
        clip = Clip(source.autoencoder.encode_clip(pixels), source.captions(job.row.caption), metadata, "", conditions)
        check_values(clip)
        return clip

    def encode(self, jobs: list[_Job], staging: Staging) -> None:
        missing = [job for job in jobs if not staging.has(job.key)]
        self._remarks["clips were already encoded by an earlier, unfinished run"] += len(jobs) - len(missing)
        missing_keys = {job.key for job in missing}
        readers = self.config.workers or min(worker_count(self.config), _MOST_CLIPS_AHEAD)
        # The encoders wait neither for the clips that follow nor for the disk.
        with ThreadPoolExecutor(readers) as reading, ThreadPoolExecutor(1) as writing:
            reads = _read_ahead(missing, reading, readers)
            writes: deque[Future[None]] = deque()
            for job in with_progress(jobs, "Encoding", len(jobs)):
                try:
                    if job.key in missing_keys:
                        members = write_members(self._encode(job, next(reads).result()))
                        writes.append(writing.submit(staging.save, job.key, members))
                    writes.append(writing.submit(staging.append, job.key))
                except BadRowError as error:
                    self.findings.refuse(f"{job.row.origin}: {error}")
                    self.check_budget()
                while len(writes) > _MOST_WAITING_WRITES or (writes and writes[0].done()):
                    writes.popleft().result()
            for write in writes:
                write.result()

    def summarise(self, jobs: list[_Job]) -> Findings:
        sizes = Counter((job.cut.width, job.cut.height, job.cut.frame_count) for job in jobs).most_common()
        listed = some_of((f"{count:,} of {'x'.join(map(str, size))}" for size, count in sizes), shown=8)
        self.findings.notices.append(f"buckets (width x height x frames): {listed}")
        self.findings.notices += [f"{count:,} {remark}" for remark, count in self._remarks.items() if count]
        return self.findings


def prepare(source: PipelineSource, config: DiffusionDataConfig, output: Path, rows_per_shard: int | None) -> Findings:
    """`output` appears only once it is complete. Until then the work is kept beside it, for a rerun to continue."""
    require_new(output)
    if config.train is None:
        raise ConfigError("data.train is not set. Add data.train=PATH.")
    work = _Preparation(source, config)
    splits = {}
    for split, sources in (("train", config.train), ("val", config.validation)):
        if sources:
            entries = expand_sources(as_list(sources), validation=split == "val")
            listings = [list_clips(entry, config, work.edits, work.findings) for entry in entries]
            splits[split] = work.plan(list(chain(*listings)))
    work.check_budget()

    if hardware.device_type() == "cpu":
        hardware.keep_freed_memory()
    with unfinished_dataset(output) as folder:
        shards = []
        for split in ("train", "val"):
            jobs = splits.get(split, [])
            staging = Staging(folder, split, [job.key for job in jobs], rows_per_shard or ROWS_PER_SHARD)
            work.encode(jobs, staging)
            written = staging.finish()
            if split in splits and not written:
                cause = "".join(f" {example}." for example in work.findings.bad_examples[:1])
                raise DataError(f"data.{'train' if split == 'train' else 'validation'} has no usable clip.{cause}")
            shards += written
        remove_leftovers(folder, shards)
        write_metadata(folder, shards, min(worker_count(config), len(shards)))
    return work.summarise([job for jobs in splits.values() for job in jobs])
