"""Each measurement gets a fresh process, so that its peak memory and its allocator are its own."""

import contextlib
import multiprocessing
import os
import random
import re
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOP_KERNELS = 12
_KERNEL_NAME_LENGTH = 120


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
    device = hardware.device_type()
    best = 0.0
    for size in (4096, 8192) if device == "cuda" else (512, 1024, 2048):
        matrix = torch.randn(size, size, device=device, dtype=hardware.dtype_of(precision))  # type: ignore[arg-type]
        for _ in range(10):
            started = time.perf_counter()
            (matrix @ matrix.T)[0, 0].item()
            best = max(best, 2 * size**3 / (time.perf_counter() - started))
    return best


def word_problem(generator: random.Random) -> dict[str, str]:
    """A row about as long as one of GSM8K's, for when no file is given."""
    total = 0
    question = []
    answer = []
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

    grad_norms: list[float] = field(default_factory=list)
    """Before clipping."""
    unsteady: list[int] = field(default_factory=list)
    """The places of the steps that compiled something, or were profiled."""
    kernels: dict[str, float] = field(default_factory=dict)
    """The longest of the profiled step, with their shares of its time."""

    @property
    def steady_steps(self) -> list[int]:
        """The first step is never among them, since it is the first to touch the memory."""
        return [step for step in range(1, len(self.seconds)) if step not in self.unsteady]

    def rate(self, amounts: Sequence[float]) -> float:
        """Per second, over the steady steps."""
        steps = self.steady_steps
        if not steps:
            raise RuntimeError("Every step compiled something, so none was timed. Run more steps.")
        return sum(amounts[step] for step in steps) / sum(self.seconds[step] for step in steps)

    @property
    def tokens_per_second(self) -> float:
        return self.rate(self.tokens)


_profiles_last_step = ContextVar("profiles_last_step", default=False)


@contextlib.contextmanager
def profiling_last_steps() -> Iterator[None]:
    """Every `StepMeter` then finds the top kernels of its last step, in place of timing it."""
    token = _profiles_last_step.set(True)
    try:
        yield
    finally:
        _profiles_last_step.reset(token)


def _top_kernels(profiler: Any, step_seconds: float) -> dict[str, float]:
    """From the raw events, as torch's own summary takes minutes for a long step. A CPU's operators may be nested."""
    import torch

    device = torch.autograd.DeviceType.CUDA if torch.cuda.is_available() else torch.autograd.DeviceType.CPU
    seconds = Counter[str]()
    for event in profiler.profiler.kineto_results.events():
        if event.device_type() == device and not event.is_user_annotation():
            seconds[event.name()[:_KERNEL_NAME_LENGTH]] += event.duration_ns() / 1e9
    return {name: spent / step_seconds for name, spent in seconds.most_common(_TOP_KERNELS)}


class StepMeter:
    """Times any trainer's steps in one way."""

    def __init__(self, steps: int) -> None:
        self._timing = Timing([], [], [], 0)
        self._profiled_step = steps - 1 if _profiles_last_step.get() else None
        self._profiler: Any = None

    @staticmethod
    def _graphs() -> int:
        from torch._dynamo.utils import counters

        return counters["stats"]["unique_graphs"]

    def start_step(self) -> None:
        import torch

        if len(self._timing.seconds) == self._profiled_step:
            kinds = torch.profiler.ProfilerActivity
            self._profiler = torch.profiler.profile(activities=[kinds.CUDA if torch.cuda.is_available() else kinds.CPU])
            self._profiler.start()
        self._graphs_before = self._graphs()
        self._started = time.perf_counter()

    def end_step(self) -> None:
        import torch

        if torch.cuda.is_available():
            torch.cuda.synchronize()
        timing = self._timing
        step = len(timing.seconds)
        timing.seconds.append(time.perf_counter() - self._started)
        if self._graphs() > self._graphs_before or step == self._profiled_step:
            timing.unsteady.append(step)
        if step == self._profiled_step:
            self._profiler.stop()
            timing.kernels = _top_kernels(self._profiler, timing.seconds[-1])

    def note(self, tokens: int, loss: float, grad_norm: float, flops: float | None = None) -> None:
        """What a step did, in the order of the steps."""
        self._timing.tokens.append(tokens)
        self._timing.losses.append(loss)
        self._timing.grad_norms.append(grad_norm)
        if flops is not None:
            self._timing.flops.append(flops)

    def finish(self) -> Timing:
        return replace(self._timing, peak_bytes=peak_memory())


def best_micro_batch(peer: str, batch_size: int, measure: Callable[[int], Timing]) -> int:
    """The rows in a forward pass at which a peer is fastest, of all that divide its batch. Prints every trial."""
    sizes = [size for size in range(1, batch_size + 1) if batch_size % size == 0]
    speeds = {size: measure(size).tokens_per_second for size in sizes}
    trials = ", ".join(f"{size}: {speed:,.1f}" for size, speed in speeds.items())
    print(f"Tokens/s of {peer} by rows in a pass: {trials}", flush=True)
    return max(sizes, key=speeds.__getitem__)


def print_comparison(results: dict[str, Timing], limit: float | None = None) -> None:
    """Bridge comes first. `limit` is in tokens/s."""
    bridge = next(iter(results.values()))
    width = max(map(len, results))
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

    class Recorder(Callback):
        def on_train_start(self, state: Any) -> None:
            self.meter = StepMeter(state.total_steps)

        def on_step_start(self, state: Any) -> None:
            self.meter.start_step()

        def on_step_end(self, state: Any) -> None:
            self.meter.end_step()
            self.meter.note(state.batch.tokens, state.metrics["loss"], state.metrics["grad_norm"], state.batch.flops)
            if state.is_last_step:
                self.timing = self.meter.finish()
                raise _Finished

    recorder = Recorder()
    with contextlib.suppress(_Finished):
        train(config, [*callbacks, recorder])
    return recorder.timing
