"""The speed of LoRA on a 4-bit base, as a share of that on an unquantised one."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.measuring import SMOLLM
from bridge.training.callbacks import Callback
from bridge.training.recipes import load_config
from bridge.training.state import GlobalState
from bridge.training.train import train


class _StepTimes(Callback):
    """On a CPU the process's own time, which other work on the machine disturbs less."""

    def __init__(self) -> None:
        self._clock = time.perf_counter if torch.cuda.is_available() else time.process_time
        self.seconds: list[float] = []

    def on_step_start(self, state: GlobalState) -> None:
        self._started = self._clock()

    def on_step_end(self, state: GlobalState) -> None:
        self.seconds.append(self._clock() - self._started)


def main(arguments: list[str] | None = None) -> None:
    from bridge.toys import write_rows

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--layers", type=int, help="default: all")
    parser.add_argument("--steps", type=int, default=6)
    options = parser.parse_args(arguments)

    seconds = {}
    with tempfile.TemporaryDirectory() as scratch:
        # Each step is one pack of four rows of 512 tokens, with few labels so that the head hides nothing.
        rows = write_rows(Path(scratch, "rows.jsonl"), [{"prompt": "la " * 470, "completion": "Yes."}] * 4)
        for quantize in (None, "nf4"):
            model = {"source": options.model, "layers": options.layers, "quantize": quantize, "recompute": False}
            settings = {"model": model, "data.train": rows, "lora.rank": 16, "output": f"{scratch}/{quantize}"}
            settings |= {"train.steps": options.steps, "train.batch_size": 4, "train.micro_batch_tokens": 2048}
            times = _StepTimes()
            train(load_config("sft", settings), [times])
            seconds[quantize] = statistics.median(times.seconds[1:])
    print(
        f"A step takes {seconds[None]:.2f} s, and {seconds['nf4']:.2f} s in NF4: {seconds[None] / seconds['nf4']:.0%}"
    )


if __name__ == "__main__":
    main()
