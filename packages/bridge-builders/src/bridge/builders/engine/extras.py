"""What every Oumi task does with the `oumi` section, whatever its model."""

from __future__ import annotations

import importlib.util
import inspect
import json
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from bridge.assembly.adapters import CONFIG_FILE
from bridge.builders.adapters import changes_the_base
from bridge.builders.callbacks import MetricsLoggerCallback, TelemetryCallback
from bridge.builders.configs import PeftSaveMode, TrainingParams
from bridge.builders.engine.config import OumiConfig
from bridge.builders.engine.events import Metrics, TrainerEvents
from bridge.builders.errors import OumiConfigError
from bridge.builders.registry import REGISTRY, RegistryType
from bridge.errors import CheckpointError
from bridge.training.callbacks import Callback
from bridge.training.checkpoint.folder import new_folder
from bridge.training.console import say

if TYPE_CHECKING:
    from bridge.training.state import GlobalState

BASE_FOLDER = "base_model"
ADAPTER_FOLDER = "adapter"


def _wandb_notices(config: OumiConfig) -> list[str]:
    """Most Oumi recipes turn W&B on, and an account is no condition for training."""
    if not config.logging.wandb_project:
        return []
    if importlib.util.find_spec("wandb") is None:
        config.logging.wandb_project = None
        return ["training.enable_wandb: wandb is not installed, so nothing is logged to it"]
    import wandb

    can_ask = "prompt" in inspect.signature(wandb.login).parameters  # older versions would stop to ask for a key
    if "WANDB_MODE" in os.environ or not can_ask or wandb.login(prompt=False, verify=False):
        return []
    wandb.teardown()
    os.environ["WANDB_MODE"] = "offline"
    return ["training.enable_wandb: W&B has no login here, so it logs offline; `wandb sync` uploads that later"]


def refuse_shards() -> NoReturn:
    raise OumiConfigError(
        "`bridge prepare` takes no Oumi config. Leave out --recipe, and give the shards as dataset_path."
    )


def settle(config: OumiConfig, rows_per_epoch: int) -> list[str]:
    """Fills in what depends on the data and the machine. Returns all notices of the translation."""
    oumi = config.oumi
    epoch = math.ceil(rows_per_epoch / config.train.batch_size)
    if oumi.save_epoch:
        config.checkpoint.every = config.checkpoint.every or epoch
    if oumi.eval_epoch:
        config.train.validate_every = config.train.validate_every or epoch
    if oumi.metrics_function:
        REGISTRY.require(oumi.metrics_function, RegistryType.METRICS_FUNCTION)
    return [*oumi.notices, *_wandb_notices(config)]


@contextmanager
def replacing_files(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder, whose files move into `folder` once all are written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".model-", dir=folder) as scratch:
            with new_folder(Path(scratch, "model")) as written:
                yield written
            # Loaders would prefer what an earlier save in another form left behind.
            for pattern in ("model*.safetensors*", "adapter_model.safetensors", "adapter_config.json", "config.json"):
                for old in folder.glob(pattern):
                    old.unlink()
            for path in written.iterdir():
                shutil.rmtree(folder / path.name, ignore_errors=True)
                path.replace(folder / path.name)
    except OSError as error:
        raise CheckpointError(f"Cannot save the model in {folder}: {error}. Its checkpoints are intact.") from None


def _pair_with_saved_base(adapter: Path, base: Path) -> None:
    """Loading a PiSSA adapter takes its part out of the base again, and the saved base has already lost it."""
    settings = json.loads((adapter / CONFIG_FILE).read_bytes())
    if changes_the_base(settings.get("init_lora_weights")):
        settings |= {"init_lora_weights": True, "base_model_name_or_path": str(base.resolve())}
        (adapter / CONFIG_FILE).write_text(json.dumps(settings, indent=2))


def save_as(mode: PeftSaveMode | None, folder: Path, write: Callable[[str, Path], None]) -> None:
    """`write` takes `whole`, `adapter` or `base`, and a folder. `mode` is None for a model without adapters."""
    parts = {
        None: {"whole": ""},
        PeftSaveMode.ADAPTER_ONLY: {"adapter": ""},
        PeftSaveMode.ADAPTER_AND_BASE_MODEL: {"adapter": "", "base": BASE_FOLDER},
        PeftSaveMode.MERGED: {"adapter": ADAPTER_FOLDER, "whole": ""},
    }[mode]
    with replacing_files(folder) as scratch:
        for part, name in parts.items():
            (scratch / name).mkdir(exist_ok=True)
            write(part, scratch / name)
        if "base" in parts:
            _pair_with_saved_base(scratch, folder / BASE_FOLDER)
    say(f"Saved the {'adapter' if parts.get('adapter') == '' else 'model'} in {folder}")


class FinalModel(Callback):
    def on_train_end(self, state: GlobalState) -> None:
        from bridge.training.checkpoint.reader import Checkpoint

        task: Any = state.task
        config = task.config
        assets = state.folder.assets
        step = config.final_step(state.step, state.best)
        has_ended = state.step == state.total_steps or state.is_out_of_patience

        def write(part: str, folder: Path) -> None:
            checkpoint = Checkpoint(state.folder.checkpoint(step), ema=True)
            if part == "base":
                task.save_base(folder)
            else:
                task.export(checkpoint, assets, folder, adapter=part == "adapter", precision=checkpoint.precision)

        with state.runtime.together():
            if state.runtime.is_main and has_ended:
                save_as(config.oumi.peft_save_mode if config.lora.enabled else None, state.folder.path, write)


class DeviceSettings(Callback):
    def __init__(self, config: OumiConfig) -> None:
        self._settings = config.oumi
        self._undo = ExitStack()

    def on_train_start(self, state: GlobalState) -> None:
        if self._settings.log_model_summary:
            say(str(state.model[0].module))
        # CPU kernels are deterministic as they are, and this would only slow them.
        if self._settings.use_deterministic and state.runtime.device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            self._undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True, warn_only=True)

    def on_step_end(self, state: GlobalState) -> None:
        every = self._settings.empty_device_cache_steps
        if every and state.step % every == 0:
            torch.cuda.empty_cache()

    def close(self, state: GlobalState) -> None:
        self._undo.close()


def run_callbacks(config: OumiConfig, predict: Callable[[GlobalState], Any]) -> list[Callback]:
    """A script passes its own to the trainer, and saves its model itself."""
    oumi = config.oumi
    output = str(config.output)
    callbacks: list[Callback] = [DeviceSettings(config)]
    if oumi.from_script:
        return callbacks
    if oumi.metrics_function:
        callbacks.append(Metrics(REGISTRY[oumi.metrics_function, RegistryType.METRICS_FUNCTION], predict))
    loggers: list[Any] = [MetricsLoggerCallback(output)]
    if oumi.include_performance_metrics:
        loggers.append(TelemetryCallback(output))
    logging = oumi.model_dump(include={"logging_steps", "logging_strategy", "logging_first_step"})
    callbacks.append(TrainerEvents(loggers, TrainingParams(output_dir=output, **logging)))
    if oumi.save_final_model:
        callbacks.append(FinalModel())
    return callbacks
