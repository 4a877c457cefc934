"""`bridge prepare`: clips and captions to latent shards. Every header is checked before anything is encoded."""

import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path

from filelock import FileLock, Timeout
from torch import Tensor

from bridge.data.config import as_list
from bridge.data.prepare import write_metadata
from bridge.data.rows import BadRowError
from bridge.data.scan import Findings, worker_count
from bridge.diffusion.config import DiffusionDataConfig
from bridge.diffusion.data.buckets import DEFAULT_FRAMES, Buckets, Cut, read_pixels
from bridge.diffusion.data.examples import Clip, Conditions
from bridge.diffusion.data.listing import Listed, list_clips
from bridge.diffusion.data.shards import LATENT_FORMAT, check_values, write_members
from bridge.diffusion.data.staging import Staging
from bridge.diffusion.progress import with_progress
from bridge.diffusion.source import PipelineSource
from bridge.errors import ConfigError, DataError, some_of
from bridge.training.runtime import hardware

ROWS_PER_SHARD = 256
_NAMED_BAD_ROWS = 20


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


class _Preparation:
    def __init__(self, source: PipelineSource, config: DiffusionDataConfig) -> None:
        self.source, self.config, self.findings = source, config, Findings()
        kind, stride = source.kind, source.autoencoder.frame_stride
        if not kind.makes_video and (config.frames or config.fps):
            raise ConfigError("data.frames and data.fps are for video, and this model trains on images.")
        self.edits = kind.pictures[-1] > 0 and not kind.makes_video
        self._needs_first_frame = kind.makes_video and 0 not in kind.pictures
        if not self.edits and (config.references or config.columns.references):
            raise ConfigError(f"Reference pictures are for a model that edits images, and this is {kind.name}.")
        if config.frames and (extra := (config.frames - 1) % stride):
            raise ConfigError(
                f"data.frames must be 1 more than a multiple of {stride}, such as {config.frames - extra}."
            )
        frames = (config.frames or DEFAULT_FRAMES) if kind.makes_video else None
        resolution = config.resolution or kind.resolution
        self.buckets = Buckets(resolution, config.aspect_ratios, source.pixels_per_patch, frames, stride, config.fps)
        self._remarks: Counter[str] = Counter()
        self._occurrences: Counter[str] = Counter()

    def check_budget(self) -> None:
        found, budget = self.findings, self.config.max_bad_rows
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
        captions, remarks = self.source.captions, self._remarks
        if len(tokens := captions.tokens(caption)) > captions.length:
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
        if (tokens := self.buckets.tokens(cut)) > self.config.max_length:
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
        source, cut = self.source, job.cut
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
        with ThreadPoolExecutor(1) as pool:
            reads = (pool.submit(_read, job) for job in missing)
            # The next clip is decoded while this one is encoded.
            ahead: Iterator[Future[list[Tensor]] | None] = (read for read, _ in pairwise(chain(reads, [None])))
            for job in with_progress(jobs, "Encoding", len(jobs)):
                try:
                    if not staging.has(job.key) and (read := next(ahead)):
                        staging.save(job.key, write_members(self._encode(job, read.result())))
                    staging.append(job.key)
                except BadRowError as error:
                    self.findings.refuse(f"{job.row.origin}: {error}")
                    self.check_budget()

    def summarise(self, jobs: list[_Job]) -> Findings:
        sizes = Counter((job.cut.width, job.cut.height, job.cut.frame_count) for job in jobs).most_common()
        listed = some_of((f"{count:,} of {'x'.join(map(str, size))}" for size, count in sizes), shown=8)
        self.findings.notices.append(f"buckets (width x height x frames): {listed}")
        self.findings.notices += [f"{count:,} {remark}" for remark, count in self._remarks.items() if count]
        return self.findings


def prepare(source: PipelineSource, config: DiffusionDataConfig, output: Path, rows_per_shard: int | None) -> Findings:
    """`output` appears only once it is complete. Until then the work is kept beside it, for a rerun to continue."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise DataError(f"{output} already exists. Choose a new folder.")
    if config.train is None:
        raise ConfigError("data.train is not set. Add data.train=PATH.")
    work, splits = _Preparation(source, config), {}
    for split, sources in (("train", config.train), ("val", config.validation)):
        if sources:
            listings = [list_clips(entry, config, work.edits, work.findings) for entry in as_list(sources)]
            splits[split] = work.plan(list(chain(*listings)))
    work.check_budget()

    if hardware.device_type() == "cpu":
        hardware.keep_freed_memory()
    scratch = output.resolve().with_name(f".{output.resolve().name}.partial")
    try:
        (folder := scratch / "dataset").mkdir(parents=True, exist_ok=True)
        with FileLock(scratch / "lock", timeout=0):
            shards = []
            for split in ("train", "val"):
                jobs = splits.get(split, [])
                staging = Staging(folder, split, [job.key for job in jobs], rows_per_shard or ROWS_PER_SHARD)
                work.encode(jobs, staging)
                shards += (written := staging.finish())
                if split in splits and not written:
                    cause = "".join(f" {example}." for example in work.findings.bad_examples[:1])
                    raise DataError(f"data.{'train' if split == 'train' else 'validation'} has no usable clip.{cause}")
            for leftover in {*folder.iterdir()} - {folder / name for name in shards}:
                (shutil.rmtree if leftover.is_dir() else Path.unlink)(leftover)  # of an interrupted run
            write_metadata(folder, shards, min(worker_count(config), len(shards)))
            folder.rename(output.resolve())
        shutil.rmtree(scratch)
    except Timeout:
        raise DataError(f"Another process is preparing {output}. Wait for it, or choose another folder.") from None
    except OSError as error:
        raise DataError(f"Cannot write {output}: {error}. The same command continues from here.") from None
    return work.summarise([job for jobs in splits.values() for job in jobs])
