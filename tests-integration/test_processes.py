"""Real processes and real signals."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from bridge.errors import CheckpointError
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.overrides import override
from bridge.training.runtime.watchdog import BEAT_SECONDS
from harness.accidents import free_port
from harness.forks import BRIDGE, Forked
from harness.marks import slow
from harness.runs import assert_same_run, column, read_metrics

ENDLESS = {"train.steps": 100_000}
PATIENCE = 180
# Pauses a save for good once its tensors are on disk and before it is published.
STUCK_SAVE = """
import sys, time
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.cli import main
publish = RunFolder.publish
RunFolder.publish = lambda self, step, *kept: time.sleep(999) if step == 6 else publish(self, step, *kept)
main()
"""
IMPATIENT = """
from bridge.training.cli import main
from bridge.training.runtime import watchdog
watchdog.SILENCE_SECONDS = 8
main()
"""
RAISES_ON_RANK_1 = """
import os
from bridge.training.callbacks.validation import Validation
from bridge.training.cli import main
if os.environ["RANK"] == "1":
    Validation.on_step_end = lambda self, state: 1 / (2 - state.step)
main()
"""


@pytest.fixture
def start(tmp_path):
    started = []

    def process(config, *arguments, program=BRIDGE, fresh=False, **environment):
        (path := tmp_path / f"{len(started)}.yaml").write_text(config.to_yaml())
        command = [*program, "train", path, *arguments]
        with (log := path.with_suffix(".log")).open("w") as output:
            options = {"stdout": output, "stderr": subprocess.STDOUT, "env": os.environ | environment}
            started.append(
                subprocess.Popen([sys.executable, *command], **options) if fresh else Forked(command, **options)
            )
        started[-1].log = log
        return started[-1]

    yield process
    for leftover in started:
        kill_with_children(leftover)


def children(process):
    return psutil.Process(process.pid).children(recursive=True)


def kill_with_children(process):
    if process.poll() is not None:
        return
    with suppress(psutil.NoSuchProcess):
        for member in [process, *children(process)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def wait_until(condition, process):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.poll() is None, process.log.read_text()
        assert time.monotonic() < deadline, process.log.read_text()
        time.sleep(0.005)


def steps_done(config):
    path = Path(config.output, "metrics.jsonl")
    return path.read_text().count("\n") if path.exists() else 0


def continued(config, extra=3):
    return override(config, {"train.steps": steps_done(config) + extra})


def uninterrupted(config, run, ranks=1):
    return run(override(config, {"output": f"{config.output}-whole"}), ranks)


@pytest.mark.parametrize("moment", ["mid-step", "mid-save"])
def test_sigkill_costs_nothing_but_time(configure, run, start, moment):
    config = configure(ENDLESS | {"checkpoint.every": 3, "data.shuffle": True})
    folder = RunFolder(config.output)
    if moment == "mid-step":
        wait_until(lambda: steps_done(config) >= 4, process := start(config))
        with pytest.raises(CheckpointError, match="another run is using"):
            run(config)
    else:
        process = start(config, program=("-c", STUCK_SAVE))
        wait_until((folder.unfinished(6) / "state.json").exists, process)
    process.kill()
    process.wait()
    config = continued(config)
    assert column(run(config)) == column(uninterrupted(config, run))
    assert all(path.name.startswith("step-") for path in folder.checkpoints.iterdir())


@pytest.mark.parametrize(
    ("number", "ranks", "fresh"),
    [
        (signal.SIGINT, 1, True),
        (signal.SIGTERM, 2, False),
        slow(signal.SIGTERM, 2, True),
    ],
)
def test_a_signal_saves_and_exits(configure, run, start, need_devices, number, ranks, fresh):
    """A fresh interpreter has to silence the libraries itself."""
    need_devices(ranks)
    config = configure(ENDLESS | {"checkpoint.every": None, "logging.tensorboard": True})
    process = start(config, "--nproc", str(ranks), fresh=fresh)
    wait_until(lambda: steps_done(config) >= 2, process)
    process.send_signal(number)
    assert process.wait(PATIENCE) == 128 + number
    assert RunFolder(config.output).saved_steps() == [steps_done(config)]
    ours = (
        "Time in a step",
        "Training ",
        "Trainable ",
        "100,000 steps",
        "step ",
        "Saving after this step",
        "Stopped and saved",
    )
    assert [line for line in process.log.read_text().splitlines() if line and not line.startswith(ours)] == []
    config = continued(config)
    assert column(run(config, ranks)) == column(uninterrupted(config, run, ranks))


def test_ranks_die_with_their_launcher(configure, start, need_devices):
    need_devices(2)
    config = configure(ENDLESS)
    wait_until(lambda: steps_done(config) >= 1, process := start(config, "--nproc", "2"))
    ranks = psutil.Process(process.pid).children()
    ranks_and_workers = children(process)
    process.kill()
    _, alive = psutil.wait_procs(ranks_and_workers, 30)
    assert len(ranks) == 2
    assert [rank for rank in alive if rank.status() != psutil.STATUS_ZOMBIE] == []


@pytest.fixture
def two_nodes(start, need_devices, pytestconfig):
    need_devices(2)

    def agents(config, *program):
        torchrun = [
            "-m",
            "torch.distributed.run",
            "--nnodes=2",
            "--master-addr=127.0.0.1",
            f"--master-port={free_port()}",
        ]
        gpus = ["0", "1"] if pytestconfig.getoption("device") == "cuda" else ["", ""]
        shared = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        return [
            start(
                config, program=[*torchrun, f"--node-rank={node}", *program], CUDA_VISIBLE_DEVICES=gpus[node], **shared
            )
            for node in (0, 1)
        ]

    return agents


@pytest.mark.slow
def test_losing_a_node_loses_only_the_steps_since_the_last_save(configure, run, two_nodes):
    config = configure(ENDLESS | {"checkpoint.every": 3, "parallel.pipeline": 2})
    first, second = two_nodes(config, *BRIDGE)
    wait_until(lambda: steps_done(config) >= 5, first)
    kill_with_children(second)
    assert first.wait(PATIENCE) != 0
    assert "Error: Rank 0 is stopping." in first.log.read_text()
    assert steps_done(config) - RunFolder(config.output).saved_steps()[-1] <= 3
    config = override(continued(config), {"parallel.pipeline": 1})
    assert_same_run(run(config), uninterrupted(config, run))


@pytest.mark.slow
def test_a_rank_that_falls_silent_is_given_up(configure, two_nodes, tmp_path):
    (tmp_path / "impatient.py").write_text(IMPATIENT)
    config = configure(ENDLESS)
    first, second = two_nodes(config, tmp_path / "impatient.py")
    wait_until(lambda: steps_done(config) >= 1, first)
    time.sleep(3 * BEAT_SECONDS)  # a rank counts as starting, and gets longer, until a beat says that it has joined
    for rank in children(second):
        rank.suspend()  # its sockets stay open, as those of a node without power seem to
    assert first.wait(PATIENCE) != 0
    assert "Rank 1 has not answered" in first.log.read_text()


def test_a_rank_that_raises_gives_the_others_its_cause(configure, two_nodes, tmp_path):
    (tmp_path / "raises.py").write_text(RAISES_ON_RANK_1)
    config = configure(ENDLESS)
    first, _ = two_nodes(config, tmp_path / "raises.py")
    assert first.wait(PATIENCE) != 0
    assert "Rank 0 is stopping. Rank 1 raised ZeroDivisionError" in first.log.read_text()
    assert read_metrics(config.output)[-1]["step"] == 2
