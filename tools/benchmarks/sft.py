"""Fine-tuning in Bridge and in TRL, beside what this machine's matrix products would allow."""

import argparse
import json
import random
import tempfile
from dataclasses import replace
from itertools import islice
from pathlib import Path

from benchmarks.language import Job, run_bridge, run_trl
from benchmarks.measuring import (
    SMOLLM,
    Timing,
    best_micro_batch,
    isolated,
    print_comparison,
    product_rate,
    word_problem,
)

_TRIAL_STEPS = 2  # the first is not timed


def write_rows(options: argparse.Namespace, path: Path) -> None:
    from bridge.data.config import ColumnsConfig
    from bridge.data.formats import read_file
    from bridge.data.records import as_row, recognise
    from bridge.data.rows import ReadOptions

    count = options.steps * options.rows
    generator = random.Random(0)
    if options.data:
        rows = [row.value for row in islice(read_file(options.data, ReadOptions()), count)]
    else:
        rows = [word_problem(generator) for _ in range(count)]
    if len(rows) < count:
        raise SystemExit(f"{options.data} has {len(rows)} rows; {options.steps} steps of {options.rows} need {count}.")
    path.write_text("".join(json.dumps(as_row(recognise(row, ColumnsConfig())[0])) + "\n" for row in rows))


def compare_trl(job: Job, rows_per_pass: int | None) -> dict[str, Timing]:
    """TRL as it comes and at its fastest, with `rows_per_pass`, or else the best in short trials of the first."""

    def trial(rows: int) -> Timing:
        return isolated(run_trl, replace(job, steps=_TRIAL_STEPS, trl_passes=job.batch_size // rows))

    rows = rows_per_pass or best_micro_batch("TRL", job.batch_size, trial)
    tuned = replace(job, trl_passes=job.batch_size // rows)
    name = f"TRL, micro-batch {rows}"
    return {name: isolated(run_trl, tuned), f"{name}, at its fastest": isolated(run_trl, tuned, True)}


def main(arguments: list[str] | None = None) -> None:
    from bridge.training.runtime.hardware import is_fast_at_bf16

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="chats in any recognised shape; default: generated word problems")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rows", type=int, default=16, help="per step")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16" if is_fast_at_bf16() else "fp32")
    parser.add_argument("--lora", type=int, metavar="RANK", help="train adapters, with PEFT in TRL")
    parser.add_argument("--without-peers", action="store_true", help="compare only Bridge's two routes")
    parser.add_argument("--peer-rows", type=int, help="TRL's micro-batch; default: try each that divides --rows")
    options = parser.parse_args(arguments)
    if options.peer_rows and options.rows % options.peer_rows:
        parser.error("--peer-rows must divide --rows")

    with tempfile.TemporaryDirectory() as scratch:
        rows = Path(scratch, "rows.jsonl")
        write_rows(options, rows)
        job = Job(options.model, rows, options.steps, options.rows, options.precision, options.lora)
        rate = isolated(product_rate, options.precision)
        results = {"Bridge": isolated(run_bridge, job)}
        results["Bridge, on transformers' layers"] = isolated(run_bridge, job, "transformers")
        if not options.without_peers:
            results |= compare_trl(job, options.peer_rows)

    bridge = results["Bridge"]
    limit = rate * bridge.tokens_per_second / bridge.rate(bridge.flops)
    print(
        f"\n{options.model} on {options.data or 'generated rows'}: {options.steps} steps, {sum(bridge.tokens):,} tokens"
    )
    print(f"{options.precision}, {f'LoRA of rank {options.lora}' if options.lora else 'all weights'}")
    print(f"Matrix products reach {rate / 1e9:,.0f} GFLOP/s, which would allow {limit:,.0f} tokens/s")
    print_comparison(results, limit)


if __name__ == "__main__":
    main()
