"""From typing `bridge train` to the end of step 1, and the memory of all its processes, for streams of two sizes."""

import argparse
import io
import json
import random
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from itertools import batched, cycle, islice
from pathlib import Path

import numpy as np
import psutil

from benchmarks.measuring import word_problem

_DISTINCT_ROWS = 2000
_ROWS_PER_FILE = 50_000


def _rows(count: int) -> Iterator[dict[str, str]]:
    generator = random.Random(0)
    return islice(cycle([word_problem(generator) for _ in range(_DISTINCT_ROWS)]), count)


def write_jsonl(folder: Path, count: int) -> None:
    lines = [f"{json.dumps(row)}\n" for row in _rows(_DISTINCT_ROWS)]
    with (folder / "rows.jsonl").open("w") as file:
        file.writelines(islice(cycle(lines), count))


def write_parquet(folder: Path, count: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    for number, rows in enumerate(batched(_rows(count), _ROWS_PER_FILE)):
        pq.write_table(pa.Table.from_pylist(list(rows)), folder / f"{number:04}.parquet", row_group_size=1000)


def write_shards(folder: Path, count: int) -> None:
    """With Energon's `.tar.idx`. All shards are links to one, since writing 2,000,000 samples would take minutes."""
    offsets = [0]
    with tarfile.open(folder / "0000.tar", "w") as archive:
        for number, row in enumerate(_rows(_DISTINCT_ROWS if count > _DISTINCT_ROWS else count)):
            content = json.dumps(row).encode()
            header = tarfile.TarInfo(f"{number}.json")
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
            offsets.append(archive.offset)
    np.array(offsets, "<u8").tofile(folder / "0000.tar.idx")
    for number in range(1, count // _DISTINCT_ROWS):
        for suffix in (".tar", ".tar.idx"):
            (folder / f"{number:04}{suffix}").hardlink_to(folder / f"0000{suffix}")


WRITERS = {"jsonl": write_jsonl, "parquet": write_parquet, "shards": write_shards}


def _usage(process: psutil.Process) -> tuple[float, int]:
    """CPU seconds and bytes, with its workers'. Pages that they share are counted once."""
    members = [process, *process.children(recursive=True)]
    cpu_seconds = sum(sum(member.cpu_times()[:2]) for member in members)
    return cpu_seconds, sum(member.memory_full_info().pss for member in members)


def first_step(*arguments: str) -> tuple[float, float, int]:
    """Seconds, and the `_usage` at that moment."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "bridge.training.cli", "train", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stdout or ():
                if line.startswith("step 1/"):
                    return time.perf_counter() - started, *_usage(psutil.Process(process.pid))
        finally:
            process.kill()  # its workers end with it
    raise SystemExit(f"The run ended with status {process.returncode} before its first step.")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000, 2_000_000])
    parser.add_argument("--formats", nargs="+", choices=list(WRITERS), default=list(WRITERS))
    parser.add_argument("--model", help="default: the tiny recipe's, so that the data is as large a part as it can be")
    parser.add_argument("--repeats", type=int, default=3, help="the median is shown")
    options = parser.parse_args(arguments)

    recipe = ["sft", f"model.source={options.model}"] if options.model else ["sft-tiny"]
    settings = [*recipe, "data.stream=true", "data.max_length=2048", "train.steps=1000", "train.batch_size=8"]
    print(f"{'format':<10}{'rows':>12}{'to step 1':>12}{'CPU time':>12}{'memory':>12}")
    for name in options.formats:
        measured: dict[int, list[tuple[float, float, int]]] = {count: [] for count in options.rows}
        with tempfile.TemporaryDirectory() as scratch:
            for count in measured:
                Path(scratch, str(count)).mkdir()
                WRITERS[name](Path(scratch, str(count)), count)
            for repeat in range(options.repeats):  # the sizes take turns, so that other load meets them alike
                for count, runs in measured.items():
                    paths = f"data.train={scratch}/{count}", f"output={scratch}/run-{count}-{repeat}"
                    runs.append(first_step(*settings, *paths))
        for count, runs in measured.items():
            seconds, cpu, memory = map(statistics.median, zip(*runs, strict=True))
            print(f"{name:<10}{count:>12,}{seconds:>10.1f} s{cpu:>10.1f} s{memory / 2**20:>8,.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
