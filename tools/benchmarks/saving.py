"""What checksums add to a save: the time spent hashing, and whole saves with and without it, in turn."""

import argparse
import random
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Buffer
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.measuring import SMOLLM, word_problem
from bridge import checksums
from bridge.models.language.tiny import write_rows
from bridge.training.callbacks import Callback
from bridge.training.recipes import load_config
from bridge.training.train import train

WITH = "with checksums"
WITHOUT = "without"
TORCH = "torch's writer"


class _TimedHash:
    """Adds the time of all its instances to `seconds`. Hashes nothing unless `is_on`."""

    seconds = 0.0
    is_on = True

    def __init__(self) -> None:
        self._hash = checksums.new_hash()

    def update(self, data: Buffer) -> None:
        if self.is_on:
            started = time.perf_counter()
            self._hash.update(data)
            _TimedHash.seconds += time.perf_counter() - started

    def hexdigest(self) -> str:
        return self._hash.hexdigest()


def _torch_writer(folder: Path, rank: int) -> Any:
    from torch.distributed.checkpoint import FileSystemWriter

    writer: Any = FileSystemWriter(folder)
    writer.checksums = {}
    return writer


class _RepeatedSaves(Callback):
    """After the first step, when Adam's moments are no longer untouched pages of zeros."""

    def __init__(self, repeats: int) -> None:
        self._repeats = repeats
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.hashing_shares: list[float] = []
        self.size = 0

    def _save(self, state: Any, way: str) -> None:
        from bridge.training.checkpoint import storage, writer

        _TimedHash.seconds = 0.0
        _TimedHash.is_on = way == WITH
        with ExitStack() as patches:
            patches.enter_context(patch.object(storage, "new_hash", _TimedHash))
            if way == TORCH:
                patches.enter_context(patch.object(writer, "ChecksummedWriter", _torch_writer))
            started = time.perf_counter()
            writer.PendingCheckpoint(state, {}).finish()
            seconds = time.perf_counter() - started
        self.seconds[way].append(seconds)
        if way == WITH:
            self.hashing_shares.append(_TimedHash.seconds / seconds)
        checkpoint = state.folder.checkpoint(state.step)
        self.size = sum(path.stat().st_size for path in checkpoint.iterdir())
        shutil.rmtree(checkpoint)

    def on_step_end(self, state: Any) -> None:
        generator = random.Random(0)
        for _ in range(self._repeats):
            for way in generator.sample([WITH, WITHOUT, TORCH], 3):
                self._save(state, way)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--disk", help="a folder on the disk to save to")
    options = parser.parse_args(arguments)

    saves = _RepeatedSaves(options.repeats)
    with tempfile.TemporaryDirectory(dir=options.disk) as scratch:
        rows = write_rows(Path(scratch, "rows.jsonl"), [word_problem(random.Random(0))])
        run = {"output": Path(scratch, "run"), "model.source": options.model, "data.train": rows}
        # What a save costs does not depend on the weights' values, so none are downloaded.
        one_step = {"model.init": "random", "model.compile": False, "train.steps": 1, "train.batch_size": 1}
        train(load_config("sft", run | one_step), [saves])

    print(f"\nA checkpoint of {saves.size / 2**30:.2f} GiB, saved {options.repeats} times in each way")
    for way in (WITH, WITHOUT, TORCH):
        times = saves.seconds[way]
        print(f"  {way:<16} median {statistics.median(times):.2f} s, from {min(times):.2f} to {max(times):.2f}")
    shares = saves.hashing_shares
    print(f"Hashing takes {statistics.median(shares):.1%} of a save, from {min(shares):.1%} to {max(shares):.1%}")


if __name__ == "__main__":
    main()
