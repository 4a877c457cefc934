"""Seconds from typing `bridge check` to its end, and from `bridge train` to the end of its first step.

Each command runs once to warm the caches, and is then timed.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time

BRIDGE = (sys.executable, "-m", "bridge.training.cli")
RECIPES = ("quickstart", "sft-tiny", "omni-tiny", "wan-tiny", "bagel-tiny")


def seconds_to_check(settings: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run([*BRIDGE, "check", *settings], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


def seconds_to_first_step(settings: list[str]) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        command = [*BRIDGE, "train", *settings, f"output={scratch}/run"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout or ():
                if line.startswith("step 1/"):
                    process.kill()
                    return time.perf_counter() - started
    raise SystemExit(f"The run ended with status {process.returncode} before its first step.")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=RECIPES)
    parser.add_argument("--model", help="in place of each recipe's own")
    parser.add_argument("--repeats", type=int, default=3, help="the median is shown")
    parser.add_argument("--warm", action="store_true", help="the caches are warm already")
    options = parser.parse_args(arguments)

    print(f"{'':<12}{'check':>8}{'first step':>14}")
    for recipe in options.recipes:
        settings = [recipe, f"model.source={options.model}"] if options.model else [recipe]
        if not options.warm:
            seconds_to_first_step(settings)
        check = statistics.median(seconds_to_check(settings) for _ in range(options.repeats))
        first_step = statistics.median(seconds_to_first_step(settings) for _ in range(options.repeats))
        print(f"{recipe:<12}{check:6.1f} s{first_step:12.1f} s", flush=True)


if __name__ == "__main__":
    main()
