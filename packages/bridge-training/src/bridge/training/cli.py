"""The `bridge` command. Each subcommand imports what it needs, so that `--help` is instant."""

import io
import os
import signal
import sys
import traceback
from contextlib import redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bridge.errors import ConfigError, DataError, UserError
from bridge.training import plugins, startup
from bridge.training.console import printable, say, say_error

if TYPE_CHECKING:
    from bridge.training.config import ConfigContainer

_COMMANDS = "bridge.commands"

app = typer.Typer(
    help="Train Hugging Face models on Megatron Core.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Recipe = Annotated[str, typer.Argument(metavar="RECIPE_OR_YAML", help="A recipe, a YAML file, or module:function.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.steps=100.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Allow the model's own Python code to run.")]
RunOrModel = Annotated[str, typer.Argument(help="A run's output folder, a model folder or a Hub name.")]
Step = Annotated[int | None, typer.Option(help="The checkpoint to use. Default: the latest.")]
UseBest = Annotated[bool, typer.Option("--best", help="Use the best step by checkpoint.best.")]
Ema = Annotated[bool, typer.Option("--ema/--no-ema", help="Use the moving average, where the run kept one.")]


class Precision(StrEnum):
    FP32 = "fp32"
    BF16 = "bf16"


def _config(recipe: str, overrides: list[str] | None, ranks: int | None = None) -> "ConfigContainer":
    with startup.importing():
        from bridge.training.recipes import load_config

        return load_config(recipe, overrides or (), ranks)


def _import_task(config: "ConfigContainer") -> None:
    """Imports the task's code, and with it torch and transformers. `create_task` reports a task that is unknown."""
    with startup.importing():
        from bridge.training.runtime.quiet import silence_libraries
        from bridge.training.task import GROUP

        silence_libraries()
        for point in plugins.installed(GROUP).select(name=config.task):
            point.load()


@app.command()
def train(
    recipe: Recipe,
    overrides: Overrides = None,
    nproc: Annotated[int, typer.Option(min=1, help="Processes to start on this machine, one per GPU.")] = 1,
) -> None:
    """Train, or resume if `output` holds a checkpoint."""
    from bridge.training.runtime.slurm import find_step

    step = find_step()
    ranks = nproc * (step.tasks if step else 1)
    config = _config(recipe, overrides, ranks if ranks > 1 else None)
    _import_task(config)
    from bridge.training.runtime.process import train_as_process

    raise typer.Exit(train_as_process(config, nproc))


@app.command()
def recipes(
    name: Annotated[str | None, typer.Argument(help="The recipe to print.")] = None,
    overrides: Overrides = None,
    source: Annotated[Path | None, typer.Option("--from", help="Print what another tool's YAML file becomes.")] = None,
) -> None:
    """List the recipes, or print one as YAML to edit."""
    from bridge.training.recipes import summaries

    if source is not None:
        if name is not None:  # with --from, the first argument is already an override
            overrides = [name, *(overrides or ())]
        name = str(source.absolute())
    if name is not None:
        print(_config(name, overrides).to_yaml(), end="")
        return
    for recipe, summary in summaries().items():
        say(f"{recipe:<16}{summary}")


@app.command()
def check(
    recipe: Recipe,
    overrides: Overrides = None,
    nproc: Annotated[int | None, typer.Option(min=1, help="Ranks to plan for, over all nodes.")] = None,
    samples: Annotated[int, typer.Option(min=0, help="Rows to show.")] = 2,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    gpu_memory: Annotated[float | None, typer.Option(metavar="GIB", help="Plan for GPUs with this much each.")] = None,
) -> None:
    """Report on data, loss masks and memory, without training."""
    config = _config(recipe, overrides, nproc)
    _import_task(config)
    from bridge.training import check as checking

    report = checking.check(config, nproc, samples, gpu_memory)
    if as_json:
        print(report.to_json())
    else:
        checking.show(report)
    if report.data.error:
        raise DataError(f"Training would stop here. {report.data.error}")
    report.require_fit()
    startup.skip_teardown()


@app.command()
def verify(
    recipe: Recipe,
    overrides: Overrides = None,
    nproc: Annotated[int | None, typer.Option(min=1, help="Ranks for the sharded run.")] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="Keep only the model's first layers.")] = None,
    rows: Annotated[int, typer.Option(min=2, help="Most rows per step.")] = 4,
) -> None:
    """Test that import, packing, sharding, resuming and export do not change this run."""
    changes = list(overrides or ())
    if layers:
        changes.append(f"model.layers={layers}")
    config = _config(recipe, changes)
    _import_task(config)
    from bridge.training import verify as verifying

    results = verifying.verify(config, nproc, rows)
    has_passed = verifying.show(results)
    raise typer.Exit(0 if has_passed else 1)


@app.command()
def prepare(
    source: Annotated[str, typer.Argument(help="A file, folder, glob or hf://owner/name.")],
    out: Annotated[Path, typer.Argument(help="A new folder.")],
    overrides: Overrides = None,
    recipe: Annotated[
        str | None, typer.Option(help="Prepare for this recipe or YAML file. Default: as model.source needs, or text.")
    ] = None,
    rows_per_shard: Annotated[int | None, typer.Option(min=1, help="Default: 10,000 rows of text.")] = None,
) -> None:
    """Turn files into Energon shards: text as it is, clips and images as latents."""
    from bridge.training.overrides import parse_overrides
    from bridge.training.preparing import write_shards

    changes = parse_overrides([f"data.train={source}", *(overrides or ())])
    findings = write_shards(changes, out, recipe, rows_per_shard)
    for notice in [*findings.notices, *(f"skipped {example}" for example in findings.bad_examples)]:
        say(f"Note: {notice}")
    say(f"Wrote {findings.rows - findings.bad_rows:,} rows to {out}; skipped {findings.bad_rows:,}")


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run's output folder.")],
    out: Annotated[Path, typer.Argument(help="A new folder.")],
    adapter: Annotated[bool, typer.Option("--adapter", help="Write the LoRA adapter, not merged weights.")] = False,
    step: Step = None,
    best: UseBest = False,
    precision: Annotated[Precision | None, typer.Option(help="Default: as trained.")] = None,
    ema: Ema = True,
    trust_remote_code: Trust = False,
    push: Annotated[str | None, typer.Option(metavar="OWNER/NAME", help="Upload the folder to the Hub.")] = None,
    public: Annotated[bool, typer.Option("--public", help="With --push: make a new repository public.")] = False,
) -> None:
    """Write a folder that transformers, PEFT or diffusers loads, with a model card."""
    from bridge.training.export import export
    from bridge.training.hub import check_upload, upload

    if public and push is None:
        raise ConfigError("--public applies to --push, which is not given.")
    if push is not None:
        check_upload(push)
    options: dict[str, Any] = {"adapter": adapter, "step": step, "precision": precision and precision.value, "ema": ema}
    exported = export(run, out, best=best, trust_remote_code=trust_remote_code, **options)
    say(f"Exported step {exported} to {out}")
    if push is not None:
        say(f"Uploaded it to {upload(out, push, public=public)}")


@app.command(name="eval")
def evaluate(
    run_or_model: RunOrModel,
    rows: Annotated[str, typer.Argument(help="Held-out rows: a file, folder, glob or hf://owner/name.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as data.columns.prompt=question.")
    ] = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(help="exact, number, json, tool_call, wer, pattern:REGEX or module:function. May be repeated."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A new file for each row's reply and scores.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")] = False,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="Default: the run's, or 256.")] = None,
    source: Annotated[bool, typer.Option("--source/--no-source", help="Compare a run with its source.")] = True,
    step: Step = None,
    best: UseBest = False,
    ema: Ema = True,
    trust_remote_code: Trust = False,
) -> None:
    """Measure the loss and scores on held-out rows, and whether a run beats its source."""
    from bridge.training import evaluation
    from bridge.training.answering import results_file
    from bridge.training.objective_config import split_names
    from bridge.training.overrides import parse_overrides

    options: dict[str, Any] = {"step": step, "best": best, "ema": ema, "trust_remote_code": trust_remote_code}
    options |= {"max_new_tokens": max_new_tokens, "with_source": source, "changes": parse_overrides(overrides or ())}
    names = [name for listed in metric for name in split_names(listed)] if metric else None
    with results_file(out) as lines, redirect_stdout(sys.stderr if as_json else sys.stdout):
        report = evaluation.evaluate(run_or_model, rows, names, **options)
        lines += report.lines()
    if as_json:
        say(report.to_json())
    else:
        evaluation.show(report)


@app.command()
def generate(
    run_or_model: RunOrModel,
    prompt: Annotated[
        str | None, typer.Option(help="The user's message, the text to continue, or what to draw.")
    ] = None,
    options: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as steps=20.")] = None,
    image: Annotated[list[Path] | None, typer.Option(help="Shown to the model. May be repeated.")] = None,
    audio: Annotated[list[Path] | None, typer.Option(help="Played to the model. May be repeated.")] = None,
    video: Annotated[list[Path] | None, typer.Option(help="Shown to the model. May be repeated.")] = None,
    out: Annotated[Path | None, typer.Option(help="The image, video or file of replies to write.")] = None,
    rows: Annotated[str | None, typer.Option(help="A file of prompts or chats, in place of --prompt.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.0,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63 - 1)] = None,
    ema: Ema = True,
    trust_remote_code: Trust = False,
) -> None:
    """Print a model's reply to a prompt, answer a file of them, or write the image or video that it makes."""
    if (prompt is None) == (rows is None):
        raise ConfigError("Give either --prompt TEXT or --rows FILE.")
    if rows is not None:
        if image or audio or video:
            raise ConfigError("--image, --audio and --video go with --prompt. Rows name their own media.")
        from bridge.training.answering import answer_file
        from bridge.training.overrides import parse_overrides
        from bridge.training.sampling import Sampling

        sampling = Sampling(max_new_tokens, temperature, seed or 0)
        how = {"ema": ema, "trust_remote_code": trust_remote_code}
        answer_file(run_or_model, rows, out, sampling, parse_overrides(options or ()), **how)
        return

    assert prompt is not None
    from bridge.training.export import generate
    from bridge.training.overrides import parse_overrides
    from bridge.training.sampling import Request

    images, clips, videos = (tuple(files or ()) for files in (image, audio, video))
    settings = parse_overrides(options or ())
    request = Request(prompt, images, clips, videos, out, max_new_tokens, temperature, seed, settings)
    (reply,) = generate(run_or_model, [request], ema=ema, trust_remote_code=trust_remote_code)
    print(printable(reply))


def _add_missing_command(name: str, package: str) -> None:
    @app.command(name, hidden=True, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
    def refuse() -> None:
        raise ConfigError(f"bridge {name} {plugins.how_to_install(package)}")


def _add_commands_of_packages() -> None:
    for point in plugins.installed(_COMMANDS):
        app.command(point.name)(point.load())
    for name, package in plugins.not_installed(_COMMANDS).items():
        _add_missing_command(name, package)


_add_commands_of_packages()


def main() -> None:
    """Runs the command in `sys.argv`, and raises `SystemExit` with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal that is not UTF-8 is no reason to fail
    try:
        app(prog_name="bridge")
    except UserError as error:
        if os.environ.get("BRIDGE_VERBOSE"):
            traceback.print_exc()
        say_error(str(error))
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def main_in_own_process() -> None:
    """The `bridge` executable."""
    startup.own_process()
    main()


if __name__ == "__main__":
    main_in_own_process()
