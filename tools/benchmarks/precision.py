"""Whether a bf16 optimizer state and FP8 products follow the loss of a plain bf16 run, on the same rows.

A step of a few rows is noisy, so the runs are compared by their mean loss over each ten steps. The exit status is 1 if
any of those differs by more than 2%.

An fp32 run stands beside them, since the plain run strays too. From a source in bf16, its model sees no change in a
weight until the fp32 master has moved half way to the next bf16 value, so it starts slowly at a low learning rate.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

from benchmarks.measuring import SMOLLM, isolated, time_bridge

BOUND = 0.02
_WINDOW = 10
_PLAIN = "bf16"
_EXACT = "fp32"
RUNS: dict[str, dict[str, Any]] = {
    _PLAIN: {},
    "optimizer.state=bf16": {"optimizer.state": "bf16"},
    "model.fp8=rowwise": {"model.fp8": "rowwise"},
    _EXACT: {"model.precision": "fp32"},
}


def _widen_products(undo: ExitStack) -> None:
    """For a CPU without bf16 instructions: multiplies bf16 values in fp32 and rounds the sums, as a GPU does."""
    import torch

    aten = torch.ops.aten
    library = undo.enter_context(torch.library._scoped_library("aten", "IMPL"))

    def multiply(kernel: Any, wide: Callable[..., Any], is_in_place: bool, keys: Any, *args: Any, **kwargs: Any) -> Any:
        if args[0].dtype != torch.bfloat16:
            return kernel.call_boxed(keys, *args, **kwargs)
        target = args[0] if is_in_place else kwargs.pop("out", None)
        product = wide(*(operand.float() for operand in args), **kwargs)
        return product.bfloat16() if target is None else target.copy_(product)

    products = {aten.mm.default: torch.mm, aten.mm.out: torch.mm, aten.bmm.default: torch.bmm}
    products |= {aten.addmm.default: torch.addmm, aten.addmm_.default: torch.addmm}
    for operator, wide in products.items():
        kernel = torch.library.get_kernel(operator, "CPU")
        library.impl(
            operator, partial(multiply, kernel, wide, operator is aten.addmm_.default), "CPU", with_keyset=True
        )


def _losses(settings: dict[str, Any]) -> list[float]:
    from bridge.nn.compiling import compiled_kernels
    from bridge.training.callbacks import Callback
    from bridge.training.recipes import load_config
    from bridge.training.runtime import hardware

    class CompiledUpdate(Callback):
        """The update that a GPU would run, even where the layers are eager."""

        def before_update(self, state: Any) -> None:
            undo.enter_context(compiled_kernels(True))

        def on_step_end(self, state: Any) -> None:
            undo.close()

    with ExitStack() as widened, ExitStack() as undo, tempfile.TemporaryDirectory() as scratch:
        if not hardware.is_fast_at_bf16():
            _widen_products(widened)
            settings = settings | {"model.compile": False}
        return time_bridge(load_config("sft", settings | {"output": scratch}), [CompiledUpdate()]).losses


def differences(losses: list[float], plain: list[float], window: int) -> list[float]:
    """Of the means over each `window` steps, as shares of the plain run's."""
    windows = zip(batched(losses, window), batched(plain, window), strict=True)
    return [abs(statistics.mean(own) / statistics.mean(expected) - 1) for own, expected in windows]


def main(arguments: list[str] | None = None, call: Callable[..., Any] = isolated) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON Lines of chats, such as GSM8K's train.jsonl")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--rows", type=int, default=16, help="per step")
    parser.add_argument("--shortest", action="store_true", help="train on the file's shortest rows, for a slow machine")
    options = parser.parse_args(arguments)

    lines = options.data.read_text().splitlines()
    with tempfile.TemporaryDirectory() as scratch:
        rows = Path(scratch, "rows.jsonl")
        chosen = sorted(lines, key=len) if options.shortest else lines
        rows.write_text("\n".join(chosen[: options.steps * options.rows]))
        shared = {"model.source": options.model, "model.precision": "bf16", "data.train": rows}
        shared |= {"train": {"steps": options.steps, "epochs": None, "batch_size": options.rows}}
        losses = {name: call(_losses, shared | changes) for name, changes in RUNS.items()}

    print(json.dumps(losses))
    print(f"| Run | First {_WINDOW} steps | Last {_WINDOW} | Difference over all | Largest over {_WINDOW} | In one |")
    print("|---|---|---|---|---|---|")
    largest = {name: max(differences(own, losses[_PLAIN], _WINDOW)) for name, own in losses.items()}
    for name, own in losses.items():
        means = f"{statistics.mean(own[:_WINDOW]):.4f} | {statistics.mean(own[-_WINDOW:]):.4f}"
        shares = [max(differences(own, losses[_PLAIN], window)) for window in (options.steps, _WINDOW, 1)]
        print(f"| {name} | {means} | {' | '.join(f'{share:.2%}' for share in shares)} |")
    straying = [name for name, difference in largest.items() if name != _EXACT and not difference <= BOUND]
    if straying:
        raise SystemExit(f"More than {BOUND:.0%} from the bf16 run: {', '.join(straying)}")


if __name__ == "__main__":
    main()
