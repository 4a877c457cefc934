"""Turns a run into a folder that its model's own library loads, and samples from either."""

import shutil
import tempfile
from pathlib import Path

from bridge.errors import CheckpointError, ConfigError
from bridge.training.checkpoint.folder import RUN_FORMAT, RunFolder, read_versioned
from bridge.training.config import ConfigContainer, ModelConfig, Precision
from bridge.training.overrides import override, read_yaml
from bridge.training.runtime.quiet import silence_libraries
from bridge.training.task import Task, create_task


def _open_run(run: str | Path, trust_remote_code: bool) -> tuple[RunFolder, Task]:
    folder = RunFolder(run)
    if not folder.marker.is_file():
        raise CheckpointError(f"{run} is not a run folder. Give the folder that was `output` in training.")
    read_versioned(folder.marker, RUN_FORMAT)
    if not folder.saved_steps():
        raise CheckpointError(f"{run} has no checkpoint yet.")
    # Whoever opens a run decides whether to trust its model's code, not whoever wrote its config.
    return folder, create_task(override(read_yaml(folder.config), {"model.trust_remote_code": trust_remote_code}))


def export(
    run: str | Path,
    output: str | Path,
    *,
    adapter: bool = False,
    step: int | None = None,
    precision: Precision | None = None,
    trust_remote_code: bool = False,
) -> int:
    """Exports `step`, or the latest, in the precision it was trained in. `output` appears only once complete."""
    silence_libraries()
    folder, task = _open_run(run, trust_remote_code)
    steps, target = folder.saved_steps(), Path(output).expanduser().absolute()
    if step is not None and step not in steps:
        raise CheckpointError(f"{run} has no checkpoint of step {step}. It has: {', '.join(map(str, steps))}.")
    if adapter and not task.config.lora.enabled:
        raise ConfigError(f"--adapter needs a LoRA run, and {run} trained all its weights.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ConfigError(f"{output} already exists. Choose a new folder.")

    from safetensors import SafetensorError

    from bridge.training.checkpoint.reader import Checkpoint

    checkpoint = Checkpoint(folder.checkpoint(steps[-1] if step is None else step))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.partial-", dir=target.parent) as scratch:
            (written := Path(scratch, "model")).mkdir()
            task.export(
                checkpoint, folder.assets, written, adapter=adapter, precision=precision or checkpoint.precision
            )
            written.rename(target)
    except (OSError, SafetensorError, shutil.Error) as error:
        raise CheckpointError(f"Cannot write {output}: {error}.") from None
    return checkpoint.step


def generate(
    run_or_model: str | Path,
    prompts: list[str],
    *,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    trust_remote_code: bool = False,
) -> list[str]:
    """A reply to each prompt from a run's latest checkpoint, a model folder or a Hub model."""
    silence_libraries()
    if not RunFolder(run_or_model).marker.is_file():
        model = ModelConfig(source=str(run_or_model), trust_remote_code=trust_remote_code)
        task = create_task(ConfigContainer(model=model))
        return task.generate(None, prompts, max_new_tokens=max_new_tokens, temperature=temperature)
    _, task = _open_run(run_or_model, trust_remote_code)
    with tempfile.TemporaryDirectory(prefix="bridge-") as scratch:
        export(run_or_model, scratch, trust_remote_code=trust_remote_code)
        return task.generate(Path(scratch), prompts, max_new_tokens=max_new_tokens, temperature=temperature)
