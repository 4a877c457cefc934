"""Several nodes, as processes on this machine that have Slurm's variables and meet on loopback."""

import os
import signal
import subprocess
import time
from contextlib import ExitStack

import pytest

from bridge.training.overrides import override
from bridge.training.runtime.slurm import find_step, first_host
from harness.accidents import Training, free_port, slurm_task, steps_logged
from harness.docs import blocks
from harness.marks import slow
from harness.runs import column, read_metrics

ENDLESS = {"train.steps": 100_000, "checkpoint.every": None}
IMPATIENT = """
from bridge.training.checkpoint import resuming
from bridge.training.cli import main
from bridge.training.runtime import watchdog
watchdog.BEAT_SECONDS, watchdog.SILENCE_SECONDS, watchdog.GRACE_SECONDS = 0.2, 4, 1
resuming.VISIBLE_WITHIN_SECONDS = 0.5
"""
SLOW_TO_INDEX = """
import time
from bridge.training import train
preflight = train.preflight
train.preflight = lambda *arguments: time.sleep(7) or preflight(*arguments)
"""
# As when a node's scratch disk is mounted over the run folder after the run has begun.
WRITES_ELSEWHERE = """
import pathlib
from bridge.training.checkpoint.folder import RunFolder
unfinished = RunFolder.unfinished
RunFolder.unfinished = lambda self, name: pathlib.Path("elsewhere") if name == 2 else unfinished(self, name)
"""


def program(*parts):
    return "-c", "".join([IMPATIENT, *parts, "main()"])


@pytest.fixture
def srun(tmp_path, need_devices, pytestconfig):
    """Starts one of two tasks, each a node with its own cache and working directory."""
    need_devices(2)
    port = free_port()

    with ExitStack() as started:

        def start(task, config, ranks=1, variables=None, **options):
            node = tmp_path / f"node-{task}"
            node.mkdir(exist_ok=True)
            own = {"BRIDGE_CACHE": str(node / "cache"), **(variables or {})}
            if pytestconfig.getoption("device") == "cuda":
                own["CUDA_VISIBLE_DEVICES"] = ",".join(str(task * ranks + rank) for rank in range(ranks))
            variables = slurm_task(task, 2, port) | own
            return started.enter_context(Training(config, ranks, variables=variables, cwd=node, **options))

        yield start


@pytest.mark.slow
def test_two_launchers_are_one_job_that_stops_on_slurms_warning_and_resumes(configure, run, srun, need_devices):
    need_devices(4)
    config = configure(ENDLESS)
    first, second = (srun(task, config, ranks=2) for task in (0, 1))
    first.wait_for_step(2)
    for launcher in (first, second):
        launcher.send_signal(signal.SIGUSR1)
    assert first.finish() == second.finish() == 138
    assert "on 4 " in first.output
    assert second.output == ""
    assert first.folder.saved_steps() == [steps_logged(first.folder)]

    config = override(config, {"train.steps": steps_logged(first.folder) + 1})
    assert [launcher.finish() for launcher in [srun(task, config, ranks=2) for task in (0, 1)]] == [0, 0]
    assert column(read_metrics(config.output)) == column(run(override(config, {"output": f"{config.output}-whole"}), 4))


@pytest.mark.parametrize("late", [slow("to start"), "to index"])
def test_a_late_rank_is_not_taken_for_dead(configure, run, srun, late):
    config = configure()
    lazy = {"TORCH_GLOO_LAZY_INIT": "1"}  # then gloo, like NCCL, starts without waiting for the other ranks
    first = srun(0, config, variables=lazy, program=program())
    if late == "to start":
        first.wait_until(lambda: "still waiting for rank 1" in first.output)
        time.sleep(2)
    second = srun(1, config, variables=lazy, program=program(SLOW_TO_INDEX if late == "to index" else ""))
    assert first.finish() == second.finish() == 0
    assert column(read_metrics(config.output)) == column(run(configure(), 2))


@pytest.mark.slow
@pytest.mark.parametrize("late", [0, 1])
def test_a_launcher_may_be_a_minute_late(configure, run, srun, need_devices, tmp_path, late):
    """With the watchdog's own limits."""
    need_devices(4)
    config = configure()
    lazy = {"TORCH_GLOO_LAZY_INIT": "1"}
    early = srun(1 - late, config, ranks=2, variables=lazy)
    time.sleep(60)
    assert srun(late, config, ranks=2, variables=lazy).finish() == early.finish() == 0
    assert all(any((tmp_path / f"node-{task}/cache").rglob("tokens")) for task in (0, 1))
    assert column(read_metrics(config.output)) == column(run(configure(), 4))


@pytest.mark.parametrize("lacking", [0, 1])
def test_a_file_that_one_node_lacks_ends_both_at_once(configure, srun, tmp_path, lacking):
    config = configure()
    (tmp_path / f"node-{1 - lacking}").mkdir()
    (tmp_path / f"node-{1 - lacking}/rows.jsonl").symlink_to(config.data.train)
    tasks = [srun(task, override(config, {"data.train": "rows.jsonl"}), program=program()) for task in (0, 1)]
    assert [task.finish() for task in tasks] == [2, 2]
    assert f"Rank {lacking}: rows.jsonl matches no file" in tasks[1 - lacking].output
    assert all(task.output.count("Error: ") == 1 for task in tasks)


def test_an_output_that_is_not_shared_is_found_before_step_1(configure, srun):
    tasks = [srun(task, configure({"output": "run"}), program=program()) for task in (0, 1)]
    assert [task.finish() for task in tasks] == [2, 2]
    assert all("ranks 0 and 1 do not see the same run" in task.output for task in tasks)
    assert steps_logged(tasks[0].folder) == 0


def test_a_checkpoint_that_lacks_a_ranks_file_is_not_published(configure, srun):
    config = configure({"checkpoint": {"every": 1, "keep": 1}})
    first, second = srun(0, config), srun(1, config, program=program(WRITES_ELSEWHERE))
    assert first.finish() == second.finish() == 2
    assert "to __1_0.distcp, and rank 0 sees 0 of them. The checkpoint of step 1 is intact" in first.output
    assert [path.name for path in first.folder.checkpoints.iterdir()] == ["step-1"]


def test_a_batch_script_without_srun_trains_alone_and_says_so(configure):
    with Training(configure(), variables={"SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}) as alone:
        assert alone.finish() == 0
    assert "Note: Slurm gave this job 8 tasks" in alone.output


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("a", "a"), ("a,b", "a"), ("gpu[07-09,12],cpu1", "gpu07"), ("r[2,4]-n[010-019].x,y[1-2]", "r2-n010.x")],
)
def test_the_first_node_is_read_from_slurms_list(hosts, first):
    assert first_host(hosts) == first


def test_ranks_that_something_else_has_numbered_are_left_alone(monkeypatch):
    for name, value in slurm_task(1, 2, port=1).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("MASTER_PORT")
    assert find_step().variables(1, 4) == {
        "RANK": "5",
        "WORLD_SIZE": "8",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "20420",
    }
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "SLURM_PTY_PORT": "1"}.items():
        with monkeypatch.context() as changed:
            changed.setenv(name, value)
            assert find_step() is None


@pytest.mark.parametrize(("status", "requeues"), [(138, True), (0, False), (2, False), (143, False)])
def test_the_manuals_batch_script_requeues_after_slurms_warning(tmp_path, status, requeues):
    script = blocks("docs/clusters.md", "bash")[0]
    stand_ins = f"srun() {{ return {status}; }}; scontrol() {{ echo scontrol $@; }}\n"
    variables = os.environ | {"SLURM_JOB_ID": "42"}
    ended = subprocess.run(["bash", "-c", stand_ins + script], env=variables, capture_output=True, text=True)
    assert f"--signal={signal.Signals(138 - 128).name.removeprefix('SIG')}@" in script
    assert (ended.stdout, ended.returncode) == (("scontrol requeue 42\n", 0) if requeues else ("", status))
