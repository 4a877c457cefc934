"""Each measurement gets a fresh process, so that its peak memory and its allocator are its own."""

import contextlib
import multiprocessing
import os
import random
import re
import signal
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _quietly[R](function: Callable[..., R], *arguments: Any) -> R:
    from bridge.training.runtime.quiet import silence_libraries

    silence_libraries()
    with contextlib.redirect_stdout(sys.stderr):
        return function(*arguments)


def isolated[R](function: Callable[..., R], *arguments: Any, timeout: float | None = None) -> R:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        pid = process.submit(os.getpid).result()
        try:
            return process.submit(_quietly, function, *arguments).result(timeout)
        except TimeoutError:
            os.kill(pid, signal.SIGKILL)
            raise


def process_memory(kind: str = "VmHWM") -> int:
    """In bytes; by default the peak resident size."""
    match = re.search(rf"{kind}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match is not None
    return int(match[1]) << 10


def peak_memory() -> int:
    import torch

    return torch.cuda.max_memory_reserved() if torch.cuda.is_available() else process_memory()


def compile_layers(layers: Iterable[Any]) -> None:
    """A peer at its fastest has these compiled for any shape, and Bridge's allocator setting."""
    import torch

    from bridge.training.runtime import hardware

    hardware.keep_freed_memory()
    torch._dynamo.config.recompile_limit = 64
    torch._dynamo.config.fail_on_recompile_limit_hit = True  # or layers would silently run eagerly
    for layer in layers:
        layer.compile(dynamic=True)


def product_rate(precision: str) -> float:
    """FLOP/s of the fastest of several square matrix products."""
    import torch

    from bridge.training.runtime import hardware

    hardware.keep_freed_memory()
    device, best = hardware.device_type(), 0.0
    for size in (4096, 8192) if device == "cuda" else (512, 1024, 2048):
        matrix = torch.randn(size, size, device=device, dtype=hardware.dtype_of(precision))  # type: ignore[arg-type]
        for _ in range(10):
            started = time.perf_counter()
            (matrix @ matrix.T)[0, 0].item()
            best = max(best, 2 * size**3 / (time.perf_counter() - started))
    return best


def word_problem(generator: random.Random) -> dict[str, str]:
    """A row about as long as one of GSM8K's, for when no file is given."""
    total, question, answer = 0, [], []
    for day in range(1, generator.randint(3, 6) + 1):
        sold = generator.randint(2, 99)
        question.append(f"On day {day} the bakery sold {sold} loaves.")
        answer.append(
            f"After day {day} it had sold {total} + {sold} = <<{total}+{sold}={total + sold}>>{total + sold}."
        )
        total += sold
    return {"question": " ".join([*question, "How many in all?"]), "answer": "\n".join([*answer, f"#### {total}"])}


@dataclass
class Timing:
    """One trainer's steps."""

    seconds: list[float]
    tokens: list[int]
    losses: list[float]
    peak_bytes: int
    flops: list[float] = field(default_factory=list)
    """Of the products that each step needs: no padding, no recomputation. Only Bridge counts them."""

    def rate(self, amounts: Sequence[float], untimed: int = 1) -> float:
        """Per second, without the first steps, in which kernels are compiled and memory is first touched."""
        return sum(amounts[untimed:]) / sum(self.seconds[untimed:])

    @property
    def tokens_per_second(self) -> float:
        return self.rate(self.tokens)


def best_micro_batch(peer: str, batch_size: int, measure: Callable[[int], Timing]) -> int:
    """The rows in a forward pass at which a peer is fastest, of all that divide its batch. Prints every trial."""
    sizes = [size for size in range(1, batch_size + 1) if batch_size % size == 0]
    speeds = {size: measure(size).tokens_per_second for size in sizes}
    trials = ", ".join(f"{size}: {speed:,.1f}" for size, speed in speeds.items())
    print(f"Tokens/s of {peer} by rows in a pass: {trials}", flush=True)
    return max(sizes, key=speeds.__getitem__)


def print_comparison(results: dict[str, Timing], limit: float | None = None) -> None:
    """Bridge comes first. `limit` is in tokens/s."""
    bridge, width = next(iter(results.values())), max(map(len, results))
    if any(timing.tokens != bridge.tokens for timing in results.values()):
        raise SystemExit(f"The trainers saw different tokens: {[timing.tokens for timing in results.values()]}.")
    titles = ["tokens/s", "Bridge is", *["of limit"] * bool(limit), "peak GiB", "first loss", "last loss"]
    print(f"\n{'':<{width}}", *(f"{title:>11}" for title in titles))
    for name, timing in results.items():
        speed = timing.tokens_per_second
        cells = [
            f"{speed:,.1f}",
            f"{bridge.tokens_per_second / speed:.2f}x",
            *([f"{speed / limit:.0%}"] if limit else []),
        ]
        cells += [f"{timing.peak_bytes / 2**30:.2f}", f"{timing.losses[0]:.4f}", f"{timing.losses[-1]:.4f}"]
        print(f"{name:<{width}}", *(f"{cell:>11}" for cell in cells))


class _Finished(BaseException):
    """Not an `Exception`, since the loop saves a checkpoint before it lets one of those through."""


def time_bridge(config: Any, callbacks: Sequence[Any] = ()) -> Timing:
    """Trains a config or a task through the ordinary loop, and leaves before the final checkpoint."""
    from bridge.training.callbacks import Callback
    from bridge.training.train import train

    timing = Timing([], [], [], 0)

    class Recorder(Callback):
        def on_step_end(self, state: Any) -> None:
            timing.seconds.append(state.metrics["seconds"])
            timing.tokens.append(state.batch.tokens)
            timing.losses.append(state.metrics["loss"])
            timing.flops.append(state.batch.flops)
            if state.is_last_step:
                timing.peak_bytes = peak_memory()
                raise _Finished

    with contextlib.suppress(_Finished):
        train(config, [*callbacks, Recorder()])
    return timing
