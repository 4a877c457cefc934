"""Strikes `bridge train` at random moments, runs the same command again, and compares with an unbroken run.

A round ends in a kill, a closed pipe, a closed terminal, Slurm's warning or a failed write, on one rank or on two.
"""

import argparse
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from itertools import cycle, islice, product
from pathlib import Path
from random import Random

from bridge.training.checkpoint.folder import RunFolder
from bridge.training.config import ConfigContainer
from bridge.training.overrides import override
from bridge.training.recipes import load_config, summaries
from bridge.training.runtime.quiet import silence_libraries
from harness.accidents import Training, fail_writes, steps_logged
from harness.runs import column, read_metrics

# No accident may come after the last step. With a constant rate, the length can be settled afterwards.
ENDLESS = {"train.steps": 1_000_000, "optimizer.schedule": "constant", "optimizer.warmup_share": 0, "train.preview": []}
STREAMED = {"data.stream": True, "data.workers": 2}
_LONGEST_DELAY_SECONDS = 0.15


def _require(condition: bool, problem: str, run: Training) -> None:
    if not condition:
        raise SystemExit(f"{run.folder.path}: {problem}. Its status is {run.returncode}, and it printed:\n{run.output}")


def _let_it_train(run: Training, generator: Random) -> None:
    run.wait_for_step(steps_logged(run.folder) + generator.randint(1, 2))
    time.sleep(generator.uniform(0, _LONGEST_DELAY_SECONDS))


def _require_nothing_lost(run: Training, number: signal.Signals) -> None:
    _require(run.finish() == 128 + number, f"{number.name} did not stop it in order", run)
    _require(run.folder.saved_steps()[-1] == steps_logged(run.folder), "its last step was not saved", run)


def kill(run: Training, generator: Random) -> None:
    """The launcher or a rank, sometimes while it is still writing the run folder or resuming."""
    if generator.random() < 0.25:
        run.wait_until(lambda: "Training" in run.output)
    else:
        _let_it_train(run, generator)
    if generator.random() < 0.5:
        generator.choice(run.ranks()).kill()
        _require(run.finish() != 0, "it went on without a rank", run)


def close_pipe(run: Training, generator: Random) -> None:
    run.lose_reader()
    _let_it_train(run, generator)
    run.send_signal(signal.SIGTERM)
    _require_nothing_lost(run, signal.SIGTERM)


def interrupt_pipeline(run: Training, generator: Random) -> None:
    _let_it_train(run, generator)
    run.interrupt_pipeline()
    _require_nothing_lost(run, signal.SIGINT)


def hang_up(run: Training, generator: Random) -> None:
    _let_it_train(run, generator)
    run.hang_up()
    _require_nothing_lost(run, signal.SIGHUP)


def warn_of_time_limit(run: Training, generator: Random) -> None:
    _let_it_train(run, generator)
    run.send_signal(signal.SIGUSR1)
    _require_nothing_lost(run, signal.SIGUSR1)


def fail_a_write(run: Training, generator: Random) -> None:
    """On one rank. The lower limits fail its logs too."""
    _let_it_train(run, generator)
    fail_writes(generator.choice(run.ranks()), beyond=generator.choice([0, 100, 3_000, 20_000]))
    is_reported = run.finish() == 2 and run.output.count("Error: ") == 1 and "Cannot write" in run.output
    _require(is_reported and "Traceback" not in run.output, "a failed write did not give one message", run)


type Accident = Callable[[Training, Random], None]

ACCIDENTS: list[Accident] = [kill, close_pipe, fail_a_write, interrupt_pipeline, kill, hang_up, warn_of_time_limit]


def _losses(config: ConfigContainer, ranks: int) -> list[float]:
    with Training(config, ranks) as run:
        _require(run.finish() == 0, "it did not finish", run)
    return column(read_metrics(run.folder.path))


def survive(
    recipe: str, ranks: int, accidents: list[Accident], generator: Random, scratch: Path, stream: bool = False
) -> int:
    """Returns the number of steps that were compared."""
    saving = {"checkpoint.every": 2, "checkpoint.background": generator.random() < 0.5, "ema.decay": 0.9}
    config = load_config(recipe, ENDLESS | saving | (STREAMED if stream else {}) | {"output": scratch / recipe})
    for accident in accidents:
        with Training(config, ranks, on_terminal=accident is hang_up) as run:
            accident(run, generator)

    steps = steps_logged(RunFolder(scratch / recipe)) + 2
    config = override(config, {"train.steps": steps})
    unbroken = override(config, {"output": scratch / "unbroken", "checkpoint.every": None})
    losses = _losses(config, ranks)
    if len(losses) != steps or losses != _losses(unbroken, ranks):
        raise SystemExit(f"{recipe} on {ranks} ranks has other losses than an unbroken run.")
    return steps


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", help="default: every tiny one")
    parser.add_argument("--kills", type=int, default=100, help="rounds, over all recipes")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--stream", action="store_true", help="with data.stream=true and two workers on each rank")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    silence_libraries()
    generator = Random(options.seed)
    recipes = options.recipes or [name for name in summaries() if name.endswith("-tiny")]
    rounds = Counter(islice(cycle(product(recipes, options.ranks)), options.kills))
    upcoming = cycle(ACCIDENTS)
    for (recipe, ranks), count in rounds.items():
        accidents = list(islice(upcoming, count))
        generator.shuffle(accidents)
        with tempfile.TemporaryDirectory() as scratch:
            steps = survive(recipe, ranks, accidents, generator, Path(scratch), options.stream)
        names = ", ".join(accident.__name__ for accident in accidents)
        print(f"{recipe}, --nproc {ranks}: the same {steps} losses after {names}", flush=True)


if __name__ == "__main__":
    main()
