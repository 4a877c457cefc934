"""Tests, on the user's own model and data, that the ways Bridge saves time do not change the run.

Each check is a few real fp32 steps through the ordinary loop, so any task is covered.
"""

import contextlib
import json
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bridge.errors import UserError
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.config import ConfigContainer, ParallelConfig
from bridge.training.console import say
from bridge.training.export import temporary_export
from bridge.training.layouts import check_devices, check_layout, describe, fewest_ranks
from bridge.training.overrides import override
from bridge.training.runtime.launch import launch
from bridge.training.runtime.quiet import silence_libraries
from bridge.training.task import create_task
from bridge.training.train import train

LOSS_TOLERANCE = 1e-4
GRAD_NORM_TOLERANCE = 1e-3
STEPS = 3
ROWS = 4

type Steps = list[dict[str, float]]
type Launcher = Callable[[ConfigContainer, int], None]


@dataclass(frozen=True)
class Equality:
    """How far apart two runs that should be equal came out."""

    name: str
    loss_difference: float | None = None
    """The largest over the steps. None when the check could not be made; `detail` says why."""
    grad_norm_difference: float | None = None
    """Relative."""
    detail: str = ""

    @property
    def holds(self) -> bool:
        """Whether both differences are within their tolerances. A check that could not be made holds."""
        loss_agrees = (self.loss_difference or 0) <= LOSS_TOLERANCE
        grad_norm_agrees = (self.grad_norm_difference or 0) <= GRAD_NORM_TOLERANCE
        return loss_agrees and grad_norm_agrees


def _compare(name: str, first: Steps, second: Steps, detail: str = "") -> Equality:
    pairs = list(zip(first, second, strict=True))
    loss = max(abs(a["loss"] - b["loss"]) for a, b in pairs)
    norm = max(abs(a["grad_norm"] - b["grad_norm"]) / max(a["grad_norm"], b["grad_norm"], 1e-30) for a, b in pairs)
    return Equality(name, loss, norm, detail)


def _against_reference(name: str, step: dict[str, float], reference: float | None) -> Equality:
    if reference is None:
        return Equality(name, detail="this run has no such reference")
    return Equality(name, abs(step["loss"] - reference))


def _launch_quietly(config: ConfigContainer, ranks: int) -> None:
    with Path(os.devnull).open("w") as nowhere, contextlib.redirect_stdout(nowhere):
        if ranks == 1:
            train(config)
            return
        status = launch(config, ranks, nowhere)
        if status:
            raise UserError(f"The run on {ranks} ranks ended with status {status}.")


def _shortened(config: ConfigContainer, rows: int) -> ConfigContainer:
    """A few fp32 steps on one rank, each in a single pack, with nothing random and nothing logged."""
    one_pack_and_no_extras: dict[str, Any] = {
        "micro_batch_tokens": 2**31,
        "validate_every": None,
        "patience": None,
        "preview": [],
    }
    shortened: dict[str, dict[str, Any]] = {
        "model": {"precision": "fp32", "fp8": None, "dropout": False},
        "data": {"pack": True},
        "train": {"steps": STEPS, "epochs": None, "batch_size": min(config.train.batch_size, rows)},
        "optimizer": {"warmup_steps": 0, "warmup_share": 0},
        "parallel": ParallelConfig().model_dump(),
        "lora": {"dropout": 0.0},
        "tensor_inspect": {"enabled": False},
        "checkpoint": {"every": None, "keep": None, "best": None},
        "logging": {"tensorboard": False, "wandb_project": None},
    }
    return override(config, shortened | {"train": shortened["train"] | one_pack_and_no_extras})


def verify(
    config: ConfigContainer, ranks: int | None = None, rows: int = ROWS, launcher: Launcher = _launch_quietly
) -> Iterator[Equality]:
    """Checks that importing, exporting, resuming, packing, accumulating and sharding do not change this run.

    Each check trains a few steps of up to `rows` rows, and yields its result at once. Nothing is written to
    `config.output`.
    """
    silence_libraries()
    gpus = torch.cuda.device_count()
    ranks = ranks or max(fewest_ranks(config.parallel), 1 if gpus == 1 else 2)
    check_layout(create_task(config), ranks)
    check_devices(ranks)
    base = _shortened(config, rows)
    task = create_task(base)
    task.prepare()

    with tempfile.TemporaryDirectory(prefix="bridge-verify-") as scratch:

        def run(name: str, changes: dict[str, Any], ranks: int = 1) -> Steps:
            folder = RunFolder(Path(scratch, name))
            launcher(override(base, {"output": folder.path, **changes}), ranks)
            steps = [json.loads(line) for line in folder.metrics.read_text().splitlines()]
            if name != "plain":
                shutil.rmtree(folder.path)
            return steps

        plain = run("plain", {"checkpoint.every": STEPS - 1})
        kept = RunFolder(Path(scratch, "plain"))
        imported = plain
        if config.model.quantize:  # the reference has the source's own weights
            imported = run("unquantised", {"model.quantize": None, "train.steps": 1})
        yield _against_reference("imported equals source", imported[0], task.reference_loss(None, 1))

        trust = config.model.trust_remote_code
        with temporary_export(kept.path, step=STEPS - 1, precision="fp32", ema=False, trust_remote_code=trust) as model:
            reference = task.reference_loss(model, STEPS)
        if config.model.quantize and getattr(task, "trains_on_pairs", False):
            reference = None  # it would compare with the source's own weights, and the run with their 4-bit form
        yield _against_reference("exported equals trained", plain[-1], reference)

        shutil.rmtree(kept.checkpoint(STEPS))
        yield _compare("resumed equals uninterrupted", plain, run("plain", {}))
        shutil.rmtree(kept.path)

        yield _compare("packed equals unpacked", plain, run("unpacked", {"data.pack": False}))
        half = math.ceil(min(step["tokens"] for step in plain) / 2)
        yield _compare("accumulated equals one batch", plain, run("accumulated", {"train.micro_batch_tokens": half}))
        if ranks == 1:
            yield Equality("sharded equals single", detail="needs two ranks")
            return
        # Without a layout of the user's own, the ranks divide the weights as well as the rows.
        has_layout = config.parallel.ranks_per_replica * config.parallel.expert > 1
        parallel = config.parallel if has_layout else config.parallel.model_copy(update={"shard": True})
        sharded = run("sharded", {"parallel": parallel.model_dump(), "train.micro_batch_tokens": half}, ranks)
        yield _compare("sharded equals single", plain, sharded, f"{ranks} ranks {describe(parallel)}")


def _cell(difference: float | None) -> str:
    return "-" if difference is None else f"{difference:.1e}"


def _verdict(result: Equality) -> str:
    if result.loss_difference is None:
        return "skipped"
    return "ok" if result.holds else "FAILED"


def show(results: Iterable[Equality]) -> bool:
    """Prints a table as the results come, and returns whether all hold."""
    holds = True
    for number, result in enumerate(results):
        if number == 0:
            say(f"{'':<30}{'loss':>10}{'grad norm':>11}")
            say(f"{'allowed difference':<30}{LOSS_TOLERANCE:>10.1e}{GRAD_NORM_TOLERANCE:>11.1e}")
        loss = _cell(result.loss_difference)
        norm = _cell(result.grad_norm_difference)
        say(f"{result.name:<30}{loss:>10}{norm:>11}  {_verdict(result)}  {result.detail}".rstrip())
        holds &= result.holds
    return holds
