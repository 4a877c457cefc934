"""Runs the GPU cases and their peers, offline, and writes results.json and results.md.

A call ends within --minutes. Repeat it until nothing is left: it continues from results.json.

A speed is that of the steady steps. The first step, any that compiles, and the last, which is profiled, are left out.
"""

import argparse
import json
import os
import pkgutil
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from benchmarks.gpu.targets import report
from benchmarks.measuring import Timing, isolated, profiling_last_steps

# Each has `write(folder, small)`, and `SIDES`: functions of the same arguments, Bridge's first.
CASES = {
    "qwen3-8b-lora": "benchmarks.gpu.qwen:LORA_8B",
    "qwen3-1.7b": "benchmarks.gpu.qwen:FULL_1_7B",
    "qwen2.5-7b": "benchmarks.gpu.qwen:FULL_7B",
    "qwen3-30b-a3b": "benchmarks.gpu.qwen:EXPERTS",
    "bagel": "benchmarks.gpu.bagel",
    "wan": "benchmarks.gpu.diffusion",
    "omni": "benchmarks.gpu.omni",
}
_PACKAGES = ("torch", "transformers", "megatron-core", "trl", "liger-kernel", "flash-attn", "fla-core")


def _write(case: str, folder: Path, small: bool) -> None:
    pkgutil.resolve_name(CASES[case]).write(folder, small)


def _measure(case: str, side: str, folder: Path, small: bool) -> Timing:
    with profiling_last_steps():
        timing: Timing = pkgutil.resolve_name(CASES[case]).SIDES[side](folder, small)
    print(f"{case}, {side}: {timing.tokens_per_second:,.0f} tokens/s, gradient norm {timing.grad_norms[-1]:.3g}")
    return timing


def _machine() -> dict[str, Any]:
    import torch

    from bridge.training.config import ConfigContainer
    from bridge.training.runtime import hardware

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    installed = {package.name.replace("_", "-"): package.version for package in distributions()}
    versions = {name: installed.get(name) for name in _PACKAGES}
    return {"device": device, "peak_flops": hardware.peak_flops(ConfigContainer()), **versions}


def main(arguments: list[str] | None = None, call: Callable[..., Any] = isolated) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES, help="default: all")
    parser.add_argument("--out", type=Path, default=Path("runs/bench-gpu"))
    parser.add_argument("--work", type=Path, default=Path("runs/bench-work"), help="for weights, up to 20 GB at a time")
    parser.add_argument("--minutes", type=float, default=15.0)
    parser.add_argument("--small", action="store_true", help="toy shapes, for a CPU")
    parser.add_argument("--again", action="store_true", help="measure these cases anew")
    options = parser.parse_args(arguments)
    started = time.monotonic()
    budget = 60 * options.minutes
    os.environ["HF_HUB_OFFLINE"] = "1"

    def in_time(function: Callable[..., Any], *given: Any) -> Any:
        return call(function, *given, timeout=started + budget - time.monotonic())

    setting = {"machine": in_time(_machine), "small": options.small}
    if setting["machine"]["device"] == "CPU" and not options.small:
        raise SystemExit("No CUDA GPU is visible. --small runs toy shapes on the CPU.")
    path = options.out / "results.json"
    results = json.loads(path.read_text()) if path.exists() else setting | {"cases": {}}
    if results | setting != results:
        raise SystemExit(f"{path} is from another machine or size. Choose another --out.")
    options.out.mkdir(parents=True, exist_ok=True)

    left = []
    for case in options.cases or CASES:
        if options.again:
            results["cases"].pop(case, None)
        done = results["cases"].setdefault(case, {})
        folder = options.work.absolute() / case
        for side in (side for side in pkgutil.resolve_name(CASES[case]).SIDES if side not in done):
            if time.monotonic() - started > budget / 2:  # so that every side has at least half a call
                left.append(f"{case} ({side})")
                continue
            try:
                if not (done and (folder / "written").exists()):
                    shutil.rmtree(folder, ignore_errors=True)
                    folder.mkdir(parents=True)
                    in_time(_write, case, folder, options.small)
                    (folder / "written").touch()
                done[side] = asdict(in_time(_measure, case, side, folder, options.small))
            except Exception as error:  # a peer that runs out of memory or time is a result too
                done[side] = {"error": f"{type(error).__name__} {' '.join(str(error).split())[:120]}".strip()}
            path.write_text(json.dumps(results, indent=2))
        if not left:
            shutil.rmtree(folder, ignore_errors=True)
    path.write_text(json.dumps(results, indent=2))
    text = report(results)
    (options.out / "results.md").write_text(text)
    print(text + (f"\nLeft for another call: {', '.join(left)}" if left else ""))
