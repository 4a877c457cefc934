"""The `bridge` command. Each subcommand imports what it needs, so that `--help` is instant."""

import io
import os
import signal
import sys
import traceback
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bridge.errors import ConfigError, DataError, UserError
from bridge.training.console import printable, say, say_error

if TYPE_CHECKING:
    from bridge.training.config import ConfigContainer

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


class Precision(StrEnum):
    FP32 = "fp32"
    BF16 = "bf16"


def _config(recipe: str, overrides: list[str] | None) -> "ConfigContainer":
    from bridge.training.recipes import load_config

    return load_config(recipe, overrides or ())


@app.command()
def train(
    recipe: Recipe,
    overrides: Overrides = None,
    nproc: Annotated[int, typer.Option(min=1, help="Processes to start on this machine, one per GPU.")] = 1,
) -> None:
    """Train, or resume if `output` holds a checkpoint."""
    from bridge.training.runtime.process import train_as_process

    raise typer.Exit(train_as_process(_config(recipe, overrides), nproc))


@app.command()
def recipes(name: Annotated[str | None, typer.Argument(help="The recipe to print.")] = None) -> None:
    """List the recipes, or print one as YAML to edit."""
    from bridge.training.recipes import summaries

    if name is not None:
        print(_config(name, None).to_yaml(), end="")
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
) -> None:
    """Report on data, loss masks and memory, without training."""
    config = _config(recipe, overrides)
    from bridge.training import check as checking

    report = checking.check(config, nproc, samples)
    if as_json:
        print(report.to_json())
    else:
        checking.show(report)
    if report.data.error:
        raise DataError(f"Training would stop here. {report.data.error}")


@app.command()
def verify(
    recipe: Recipe,
    overrides: Overrides = None,
    nproc: Annotated[int | None, typer.Option(min=1, help="Ranks for the sharded run.")] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="Keep only the model's first layers.")] = None,
    rows: Annotated[int, typer.Option(min=2, help="Most rows per step.")] = 4,
) -> None:
    """Test that import, packing, sharding, resuming and export do not change this run."""
    config = _config(recipe, [*(overrides or ()), *([f"model.layers={layers}"] if layers else ())])
    from bridge.training import verify as verifying

    raise typer.Exit(0 if verifying.show(verifying.verify(config, nproc, rows)) else 1)


@app.command()
def prepare(
    source: Annotated[str, typer.Argument(help="A file, folder, glob or hf://owner/name.")],
    out: Annotated[Path, typer.Argument(help="A new folder.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[data.KEY=VALUE]...")] = None,
    rows_per_shard: Annotated[int, typer.Option(min=1)] = 10_000,
) -> None:
    """Turn files into Energon shards."""
    from bridge.data.prepare import prepare
    from bridge.training.config import ConfigContainer
    from bridge.training.overrides import override, parse_overrides
    from bridge.training.runtime.quiet import silence_libraries

    changes = parse_overrides([f"data.train={source}", *(overrides or ())])
    if others := [key for key in changes if not key.startswith("data.")]:
        raise ConfigError(f"{others[0]} has no effect on shards; only data keys do.")
    silence_libraries()
    findings = prepare(override(ConfigContainer(), changes).data, out, rows_per_shard)
    for notice in [*findings.notices, *(f"skipped {example}" for example in findings.bad_examples)]:
        say(f"Note: {notice}")
    say(f"Wrote {findings.rows - findings.bad_rows:,} rows to {out}; skipped {findings.bad_rows:,}")


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run's output folder.")],
    out: Annotated[Path, typer.Argument(help="A new folder.")],
    adapter: Annotated[bool, typer.Option("--adapter", help="Write a PEFT adapter, not merged weights.")] = False,
    step: Annotated[int | None, typer.Option(help="The checkpoint to use. Default: the latest.")] = None,
    precision: Annotated[Precision | None, typer.Option(help="Default: as trained.")] = None,
    trust_remote_code: Trust = False,
) -> None:
    """Write a folder that transformers or PEFT loads."""
    from bridge.training.export import export

    name = precision and precision.value
    exported = export(run, out, adapter=adapter, step=step, precision=name, trust_remote_code=trust_remote_code)  # type: ignore[arg-type]
    say(f"Exported step {exported} to {out}")


@app.command()
def generate(
    run_or_model: Annotated[str, typer.Argument(help="A run's output folder, a model folder or a Hub name.")],
    prompt: Annotated[str, typer.Option(help="The user's message, or the text to continue.")],
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.0,
    trust_remote_code: Trust = False,
) -> None:
    """Print a model's reply to a prompt."""
    from bridge.training.export import generate

    options = {"max_new_tokens": max_new_tokens, "temperature": temperature, "trust_remote_code": trust_remote_code}
    print(printable(generate(run_or_model, [prompt], **options)[0]))  # type: ignore[arg-type]


@app.command()
def inspect(
    run: Annotated[Path, typer.Argument(help="A run trained with tensor_inspect.enabled=true.")],
    out: Annotated[Path | None, typer.Option(help="Default: RUN/inspect/report.html.")] = None,
) -> None:
    """Write an HTML report of per-layer statistics."""
    from bridge.training.addons import load_addon

    say(f"Wrote {load_addon('inspect_report', 'bridge-inspect')(run, out)}")


def main() -> None:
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


if __name__ == "__main__":
    main()
