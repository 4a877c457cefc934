"""From raw chat JSON Lines to packs on one core, at two sizes of file."""

import argparse
import json
import os
import random
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from benchmarks.measuring import SMOLLM, isolated, process_memory, word_problem

BATCH_SIZE, CAPACITY, PACKED_STEPS = 512, 2048, 50


def load(model: str, path: Path) -> dict[str, float]:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    os.environ["BRIDGE_CACHE"] = str(path.with_suffix(".cache"))
    from bridge.training.runtime.quiet import silence_libraries

    silence_libraries()
    from transformers import AutoTokenizer

    from bridge.data.config import DataConfig
    from bridge.data.dataset import Dataset
    from bridge.data.encoder import Encoder
    from bridge.data.packing import plan_packs
    from bridge.models.language.pack import collate

    tokenizer = AutoTokenizer.from_pretrained(model)
    started = time.perf_counter()
    dataset = Dataset(Encoder(tokenizer, DataConfig(train=path), len(tokenizer), pairs=False), seed=0)  # type: ignore[arg-type]
    opened, sizes = time.perf_counter(), []
    for step in range(PACKED_STEPS):
        rows = dataset.train.take(step * BATCH_SIZE, BATCH_SIZE)
        for places in plan_packs(rows.column("length").tolist(), CAPACITY, ranks=1)[0]:
            sizes.append(len(collate([rows[n].sequences[0] for n in places], [0.0] * len(places)).tokens))
    return {
        "open_seconds": opened - started,
        "seconds_per_packed_token": (time.perf_counter() - opened) / sum(sizes),
        "tokens": int(dataset.indexes[0][1].entries["length"].sum(dtype="int64")),
        "fill": sum(sizes) / len(sizes) / CAPACITY,
        "peak_bytes": process_memory(),
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="JSON Lines to repeat; default: generated word problems")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    options = parser.parse_args(arguments)

    generator = random.Random(0)
    generated = (json.dumps(word_problem(generator)) for _ in range(10_000))
    lines = [line for line in options.data.read_text().splitlines() if line] if options.data else list(generated)
    print(f"{'rows':>10}{'tokens':>14}{'first start':>13}{'second':>9}{'tokens/s':>11}{'packs full':>12}{'peak MB':>9}")
    for count in options.rows:
        with tempfile.TemporaryDirectory() as scratch:
            with (path := Path(scratch, "rows.jsonl")).open("w") as file:
                file.writelines(f"{line}\n" for line in islice(cycle(lines), count))
            first, second = isolated(load, options.model, path), isolated(load, options.model, path)
        speed = 1 / (first["open_seconds"] / first["tokens"] + first["seconds_per_packed_token"])
        print(
            f"{count:>10,}{first['tokens']:>14,}{first['open_seconds']:>12.1f}s{second['open_seconds']:>8.1f}s"
            f"{speed:>11,.0f}{first['fill']:>12.1%}{first['peak_bytes'] / 1e6:>9.0f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
