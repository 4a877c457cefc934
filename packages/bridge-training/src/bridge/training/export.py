"""Turns a run into a folder that its model's own library loads, and samples from either."""

import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bridge.errors import CheckpointError, ConfigError
from bridge.settings import user_path
from bridge.training.checkpoint.assets import verify_assets
from bridge.training.checkpoint.folder import RunFolder, new_folder
from bridge.training.config import ConfigContainer, ModelConfig, Precision
from bridge.training.model_card import write_model_card
from bridge.training.overrides import media_from_here, override, read_yaml, validated
from bridge.training.plugins import offered
from bridge.training.runtime.quiet import silence_libraries
from bridge.training.sampling import FILE_FLAGS, Request, Sampling
from bridge.training.task import Task, create_task

type Chat = Sequence[Mapping[str, Any]] | Mapping[str, Any]
"""A list of messages, or a row with `messages`, `tools` and media."""


def open_run(run: str | Path, trust_remote_code: bool) -> tuple[RunFolder, Task]:
    """A run's folder and its task. The run must have a checkpoint."""
    folder = RunFolder.existing(run)
    if not folder.saved_steps():
        raise CheckpointError(f"{run} has no checkpoint yet.")
    # Whoever opens a run decides whether to trust its model's code, not whoever wrote its config.
    config = override(read_yaml(folder.config), {"model.trust_remote_code": trust_remote_code})
    return folder, create_task(config)


def _best_step(folder: RunFolder) -> int:
    from bridge.training.checkpoint.reader import Checkpoint

    latest_step = folder.saved_steps()[-1]
    record = Checkpoint(folder.checkpoint(latest_step)).best
    if record is None:
        raise ConfigError(f"--best needs a run that was trained with checkpoint.best, and {folder.path} was not.")
    if record.step is None:
        raise CheckpointError(f"{folder.path} has no best step: {record.describe()}.")
    return record.step


def chosen_step(folder: RunFolder, step: int | None, best: bool) -> int:
    """The step to use: `step` if given, the best one if `best` is set, and otherwise the latest."""
    if best and step is not None:
        raise ConfigError("Give --best or --step, not both.")
    steps = folder.saved_steps()
    chosen = _best_step(folder) if best else step
    if chosen is not None and chosen not in steps:
        raise CheckpointError(
            f"{folder.path} has no checkpoint of step {chosen}. It has: {', '.join(map(str, steps))}."
        )
    return steps[-1] if chosen is None else chosen


def export(
    run: str | Path,
    output: str | Path,
    *,
    adapter: bool = False,
    step: int | None = None,
    best: bool = False,
    precision: Precision | None = None,
    ema: bool = True,
    trust_remote_code: bool = False,
    _temporary: bool = False,
) -> int:
    """Writes a run's model as a folder that transformers, PEFT or diffusers loads, and returns the step exported.

    That is `step`, the `best` one or else the latest, by default in the precision that it was trained in. LoRA is
    merged into the weights, unless `adapter` is set. A run that kept a moving average exports that, unless `ema` is
    off. `output` appears only once it is complete.
    """
    silence_libraries()
    folder, task = open_run(run, trust_remote_code)
    step = chosen_step(folder, step, best)
    task.export_is_temporary = _temporary
    target = user_path(output).absolute()
    if adapter and not task.config.lora.enabled:
        raise ConfigError(f"--adapter needs a LoRA run, and {run} trained all its weights.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ConfigError(f"{output} already exists. Choose a new folder.")

    verify_assets(folder)

    from safetensors import SafetensorError

    from bridge.training.checkpoint.reader import Checkpoint

    checkpoint = Checkpoint(folder.checkpoint(step), ema)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.partial-", dir=target.parent) as scratch:
            chosen: Any = precision or (None if task.keeps_source_dtypes else checkpoint.precision)
            with new_folder(Path(scratch, "model")) as written:
                task.export(checkpoint, folder.assets, written, adapter=adapter, precision=chosen)
                if not _temporary:
                    is_average = ema and checkpoint.has_ema
                    write_model_card(folder, task.config, checkpoint, written, adapter, is_average)
            written.rename(target)
    except (OSError, SafetensorError, shutil.Error) as error:
        raise CheckpointError(f"Cannot write {output}: {error}.") from None
    return checkpoint.step


@contextmanager
def temporary_export(run: str | Path, **options: Any) -> Iterator[Path]:
    """Exports a run to a folder that is deleted after the block. Takes the options of `export`."""
    with tempfile.TemporaryDirectory(prefix="bridge-") as scratch:
        export(run, scratch, _temporary=True, **options)
        yield Path(scratch)


def recognise_model(source: str, trust_remote_code: bool = False) -> ConfigContainer:
    """A config whose task can sample from a model folder or a Hub model.

    Each function in the entry point group `bridge.recognisers` takes a `ModelConfig`, and returns a
    config if the model is of its kind. What none claims is taken for a language model.
    """
    model = ModelConfig(source=source, trust_remote_code=trust_remote_code)
    claims = (recognise(model) for recognise in offered("bridge.recognisers"))
    claimed: ConfigContainer | None = next(filter(None, claims), None)
    if claimed is not None:
        return claimed
    config = ConfigContainer(model=model)
    _require_readable_model(create_task(config))
    return config


def _require_readable_model(task: Task) -> int:
    """Counting the parameters opens the model, so one that nothing can open says why."""
    return task.parameter_count


def _checked(task: Task, request: Request) -> Request:
    """The request with its options validated. Files and options that the task cannot use are refused."""
    for name, flag in FILE_FLAGS.items():
        if getattr(request, name) and name not in task.accepts:
            raise ConfigError(f"{flag} is of no use to a {task.config.task} model.")
    if request.options and not task.sampling_options.model_fields:
        raise ConfigError(f"A {task.config.task} model takes no option {min(request.options)}.")
    return replace(request, options=dict(validated(task.sampling_options, request.options)))


def generate(
    run_or_model: str | Path,
    prompts: Sequence[str | Request | Chat],
    *,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    ema: bool = True,
    trust_remote_code: bool = False,
) -> list[str]:
    """A reply to each prompt, or the file it wrote, from a run's latest checkpoint, a model folder or a Hub model.

    `max_new_tokens` and `temperature` apply to strings and chats; a `Request` has its own.
    """
    silence_libraries()
    chats = {place: prompt for place, prompt in enumerate(prompts) if not isinstance(prompt, str | Request)}
    others = {place: prompt for place, prompt in enumerate(prompts) if isinstance(prompt, str | Request)}
    options = {"ema": ema, "trust_remote_code": trust_remote_code}
    sampling = Sampling(max_new_tokens, temperature, seed=secrets.randbits(63))
    replies: dict[int, str] = {}
    if chats:
        answered = _answer_chats(run_or_model, list(chats.values()), sampling, **options)
        replies.update(zip(chats, answered, strict=True))
    if others or not chats:
        answered = _answer_requests(run_or_model, list(others.values()), sampling, **options)
        replies.update(zip(others, answered, strict=True))
    return [replies[place] for place in range(len(prompts))]


def _answer_chats(
    run_or_model: str | Path, chats: list[Chat], sampling: Sampling, ema: bool, trust_remote_code: bool
) -> list[str]:
    from bridge.data.in_memory import stored_rows
    from bridge.training.answering import replies_to, subject_of

    rows = stored_rows([chat if isinstance(chat, Mapping) else {"messages": chat} for chat in chats], "prompts")
    with subject_of(run_or_model, ema=ema, trust_remote_code=trust_remote_code) as subject:
        changes = {
            **media_from_here(subject.config),
            "data.columns": dict.fromkeys(subject.config.data.columns.named()),
        }
        return [str(result.reply) for result in replies_to(subject, rows, sampling, changes)]


def _answer_requests(
    run_or_model: str | Path, prompts: list[str | Request], sampling: Sampling, ema: bool, trust_remote_code: bool
) -> list[str]:
    is_run = RunFolder(run_or_model).marker.is_file()
    if is_run:
        _, task = open_run(run_or_model, trust_remote_code)
    else:
        task = create_task(recognise_model(str(run_or_model), trust_remote_code))
    plain = partial(Request, max_new_tokens=sampling.max_new_tokens, temperature=sampling.temperature)
    requests = [_checked(task, plain(prompt) if isinstance(prompt, str) else prompt) for prompt in prompts]
    if not is_run:
        return task.generate(None, requests)
    with temporary_export(run_or_model, ema=ema, trust_remote_code=trust_remote_code) as exported:
        return task.generate(exported, requests)
