"""Builds a run's model, or any other, on the assembly line, and has it answer a file of rows in batches."""

from __future__ import annotations

import gc
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bridge.errors import ConfigError
from bridge.nn.kernel_checks import plain_kernels
from bridge.settings import user_path
from bridge.training.check import check_settings
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.config import ConfigContainer, LoraConfig
from bridge.training.console import say
from bridge.training.export import chosen_step, open_run, recognise_model, temporary_export
from bridge.training.layouts import current_ranks
from bridge.training.overrides import override
from bridge.training.runtime import hardware
from bridge.training.runtime.quiet import silence_libraries
from bridge.training.sampling import RowResult, Sampling
from bridge.training.task import Task, create_task

_ANY_LENGTH = 1 << 20
_CHAT_TEMPLATE = "chat_template.jinja"
_CHANGEABLE_SECTIONS = ("data", "model", "parallel")
_CHANGEABLE_KEYS = ("train.micro_batch_tokens", "train.cache_tokens", "lora.adapter")


@dataclass(frozen=True)
class Subject:
    """The model that `bridge eval` or `bridge generate --rows` asks, with the defaults that its run gives."""

    config: ConfigContainer
    step: int | None = None
    source: ConfigContainer | None = None
    """For a run: the model that it started as, reading rows as the run does."""
    metrics: Sequence[str] = ()
    """The run's rewards and `eval.metrics`."""
    max_new_tokens: int | None = None


def _reading_rows_as(run: ConfigContainer, config: ConfigContainer) -> ConfigContainer:
    """`config` with the run's data settings. If its task describes data in another way, it keeps its own."""
    if type(run.data) is not type(config.data):
        return config
    data = run.data.model_copy(update={"chat_template": None, "max_bad_rows": 0, "encoding": None})
    return config.model_copy(update={"data": data})


def _starting_model(run: ConfigContainer, assets: Path, trust_remote_code: bool) -> ConfigContainer:
    """The config of the model that a run started from, reading rows as the run does."""
    if isinstance(run.data.train, str | list):
        # New adapters change nothing, but a 4-bit model cannot be built without them.
        lora = run.lora if run.lora.adapter or run.model.quantize else LoraConfig()
        kept = {"task": run.task, "objective": "sft", "model": run.model, "lora": lora}
        config = override(type(run).model_validate(kept), {"train.seed": run.train.seed})
    else:
        recognised = recognise_model(str(run.model.source), trust_remote_code)
        config = override(recognised, {"model.revision": run.model.revision})
    config = _reading_rows_as(run, config)
    template = next(assets.rglob(_CHAT_TEMPLATE), None) if run.data.chat_template else None
    return override(config, {"data.chat_template": template, "model.fp8": None})


@contextmanager
def subject_of(
    run_or_model: str | Path,
    *,
    step: int | None = None,
    best: bool = False,
    ema: bool = True,
    trust_remote_code: bool = False,
) -> Iterator[Subject]:
    """Opens a run, a model folder or a Hub model. A run is exported to a folder that lasts as long as the block."""
    if not RunFolder(run_or_model).marker.is_file():
        if best or step is not None:
            raise ConfigError(f"--best and --step choose a run's checkpoint, and {run_or_model} is no run.")
        recognised = recognise_model(str(run_or_model), trust_remote_code)
        yield Subject(_writing_text(create_task(recognised)))
        return
    folder, task = open_run(run_or_model, trust_remote_code)
    run = _writing_text(task)
    step = chosen_step(folder, step, best)
    source = _starting_model(run, folder.assets, trust_remote_code)
    is_quantised = run.model.quantize is not None  # merged, it would be another model, and one that may not fit
    options: dict[str, Any] = {"step": step, "ema": ema, "trust_remote_code": trust_remote_code}
    with temporary_export(run_or_model, adapter=is_quantised, **options) as exported:
        if is_quantised:
            trained = source.model_copy(update={"lora": LoraConfig(adapter=str(exported))})
        else:
            trained = _reading_rows_as(run, recognise_model(str(exported), trust_remote_code))
        usual_length = run.grpo.max_new_tokens if run.objective == "grpo" else None
        metrics = [*run.grpo.rewards, *run.eval.metrics]
        yield Subject(trained, step, source, metrics, run.eval.max_new_tokens or usual_length)


def _writing_text(task: Task) -> ConfigContainer:
    if not task.writes_text:
        raise ConfigError(
            f"Rows are answered by models that write chat replies, and this is a {task.config.task} model."
        )
    return task.config


def for_rows(config: ConfigContainer, rows: str | Path, changes: Mapping[str, Any]) -> ConfigContainer:
    """The config that reads `rows` in file order, with the user's `changes`."""
    for key in changes:
        if key.partition(".")[0] not in _CHANGEABLE_SECTIONS and key not in _CHANGEABLE_KEYS:
            raise ConfigError(f"{key} has no effect here. Keys of data, model and parallel do.")
    data = {"train": rows, "shuffle": False, "validation": None, "validation_share": 0}
    if config.data.overlong != "split":  # only the model limits a row
        data["max_length"] = _ANY_LENGTH
    model = {"compile": False, "dropout": False, "recompute": False, "offload": False}
    for_answering = override(config, {"data": data, "model": model})
    return override(for_answering, changes)


def prepared_task(
    config: ConfigContainer, as_prompts: bool, metrics: Sequence[str | Callable[..., Any]] = ()
) -> tuple[Task, list[str]]:
    """A task whose rows are read and checked, and the notices about them."""
    task = create_task(config)
    task.only_answers = True
    task.answers_prompts = as_prompts
    task.given_metrics = metrics
    about_training = set(check_settings(task, current_ranks()))
    task.config, _ = hardware.resolve(task.config, task.parameter_count)
    return task, [notice for notice in task.prepare() if notice not in about_training]


def answer_all(questions: list[tuple[Task, Sampling]]) -> list[list[RowResult]]:
    """Builds one model, and gives each task's results. The tasks may differ only in how they read the rows."""
    from bridge.training.runtime.distributed import start_runtime  # megatron-core takes seconds to import

    first, _ = questions[0]
    with start_runtime(first.config) as runtime, plain_kernels(first.config.model.plain_kernels):
        with runtime.building():
            model, _ = first.build_model(runtime)
        results = [task.answer(model, runtime, sampling) for task, sampling in questions]
    del model
    gc.collect()  # the model's hooks form cycles, and the next model needs its memory
    return results


def replies_to(subject: Subject, rows: str | Path, sampling: Sampling, changes: Mapping[str, Any]) -> list[RowResult]:
    """The model's reply to each of `rows`, in their order."""
    changes = {"data.columns.response": None, **changes}  # the rows need none, whatever the run's had
    task, notices = prepared_task(for_rows(subject.config, rows, changes), as_prompts=True)
    for notice in notices:
        say(f"Note: {notice}")
    return answer_all([(task, sampling)])[0]


def answer_file(
    run_or_model: str, rows: str, out: Path | None, sampling: Sampling, changes: Mapping[str, Any], **options: Any
) -> None:
    """`bridge generate --rows`: a line of JSON for each row, in `out` or else printed."""
    silence_libraries()
    with (
        results_file(out) as lines,
        redirect_stdout(sys.stdout if out else sys.stderr),
        subject_of(run_or_model, **options) as subject,
    ):
        results = replies_to(subject, rows, sampling, changes)
        lines += [result.as_json() for result in results]
        for line in lines:
            del line["scores"]
        cut_off = sum(result.is_cut_off for result in results)
        if cut_off:
            say(f"Note: {cut_off:,} replies were cut off, at --max-new-tokens {sampling.max_new_tokens}")
    say(f"Wrote {len(lines):,} replies to {out}" if out else "\n".join(map(json.dumps, lines)))


@contextmanager
def results_file(path: str | Path | None) -> Iterator[list[dict[str, Any]]]:
    """Writes what the block adds to the list as JSON lines. A file that cannot be written is found before the work."""
    lines: list[dict[str, Any]] = []
    if path is None or os.environ.get("RANK", "0") != "0":
        yield lines
        return
    target = user_path(path)
    if target.exists():
        raise ConfigError(f"--out: {path} already exists. Choose a new file.")
    scratch = target.with_name(f".{target.name}.partial")
    with _writing(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch.touch()
    try:
        yield lines
        with _writing(path):
            text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
            scratch.write_text(text, "utf-8", errors="backslashreplace")
            scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def _writing(path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"--out: {path} cannot be written ({error.strerror}).") from None
