"""Trains a toy of every causal model type that transformers has, and compares three steps with a plain loop.

Each must be packed and exact, padded and exact, or refused with a message. Its export must be the trained model.
"""

import argparse
import contextlib
import io
import os
import tempfile
import traceback
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from bridge.errors import UserError
from bridge.training.config import ConfigContainer
from bridge.training.export import export
from bridge.training.recipes import load_config
from bridge.training.runtime.quiet import silence_libraries
from bridge.training.task import create_task
from bridge.training.train import train
from harness.model_types import write_toy
from harness.runs import assert_same_run, chatml_batches, load_plainly, plain_loop, read_metrics, row_loss

PACKED = "packed and exact"
PADDED = "padded and exact"
REFUSED = "refused"
NO_TOY = "no toy"
WRONG = "WRONG"


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def _config(folder: Path) -> ConfigContainer:
    changes = {
        "output": folder / "run",
        "model": {"source": folder / "toy", "backend": "transformers", "precision": "fp32"},
        "data.shuffle": False,
        "train": {"steps": 3, "batch_size": 5},
        "optimizer.lr": 1e-4,
        "logging.tensorboard": False,
    }
    return load_config("sft-tiny", changes)


def try_type(model_type: str, folder: Path, is_verbose: bool) -> tuple[str, str]:
    """The verdict, and any reason for it."""
    config = _config(folder)
    try:
        model = load_plainly(write_toy(folder / "toy", model_type))
        expected = plain_loop(model.train(), config)
        if not torch.tensor([[step["loss"], step["grad_norm"]] for step in expected]).isfinite().all():
            return NO_TOY, "plain transformers gives a loss or gradient that is not finite"
    except Exception as error:
        return NO_TOY, _first_line(error)
    task: Any = create_task(config)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            train(task)
        assert_same_run(read_metrics(folder / "run"), expected)
        export(folder / "run", folder / "export")
        row = next(chatml_batches(config))[1]
        losses = [row_loss(each, row).item() for each in (load_plainly(folder / "export"), model.eval())]
        assert abs(losses[0] - losses[1]) < 1e-4, f"the export gives {losses[0]}, and the plain loop {losses[1]}"
    except UserError as error:
        return REFUSED, str(error).replace(str(folder), "")[:200]
    except Exception as error:
        if is_verbose:
            traceback.print_exc()
        return WRONG, f"{_first_line(error)} {vars(task.spec).get('abilities') if is_verbose else ''}"
    abilities = task.spec.abilities
    notes = [abilities.reason, "" if abilities.finish else "forms all logits"]
    return PACKED if abilities.batching == "packed" else PADDED, "; ".join(filter(None, notes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--verbose", action="store_true", help="show the traceback of a wrong result")
    options = parser.parse_args()
    silence_libraries()
    verdicts = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["BRIDGE_CACHE"] = scratch
        for model_type in options.types:
            with tempfile.TemporaryDirectory() as folder:
                verdict, reason = try_type(model_type, Path(folder), options.verbose)
            verdicts[verdict].append(model_type)
            print(f"{model_type:<28} {verdict:<17} {reason}", flush=True)
    print(", ".join(f"{len(verdicts[verdict])} {verdict}" for verdict in (PACKED, PADDED, REFUSED, NO_TOY, WRONG)))
    if verdicts[WRONG]:
        raise SystemExit(f"Wrong results: {', '.join(verdicts[WRONG])}")


if __name__ == "__main__":
    main()
