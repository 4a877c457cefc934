"""A forked process stands in for a new one, so it must behave like one."""

import os
import signal
import subprocess

import pytest
import torch.distributed as dist

from bridge.training.runtime.hardware import is_fast_at_bf16
from harness.forks import BRIDGE, Forked, run_forked
from harness.runs import assert_same_run, read_metrics

DESCRIBES_ITSELF = """
import os, sys
print(os.environ["WORD"], os.getcwd(), os.getsid(0) == os.getpid(), *sys.argv[1:])
sys.exit("failed")
"""


def test_it_has_its_own_environment_folder_session_and_status(tmp_path):
    result = run_forked(["-c", DESCRIBES_ITSELF, 7], env=os.environ | {"WORD": "hello"}, cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr) == (1, f"hello {tmp_path} True 7\n", "failed\n")


def test_it_is_read_through_a_pipe_and_ended_by_a_signal():
    with Forked(["-c", "import time; print('ready', flush=True); time.sleep(999)"], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == "ready\n"
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == -signal.SIGTERM
        assert process.stdout.read() == ""


def test_it_launches_ranks_that_train_as_any_others(configure, run, need_devices, tmp_path):
    need_devices(2)
    config = configure()
    (tmp_path / "run.yaml").write_text(config.to_yaml())
    result = run_forked([*BRIDGE, "train", tmp_path / "run.yaml", "--nproc", 2])
    assert (result.returncode, result.stderr) == (0, "")
    assert_same_run(read_metrics(config.output), run(configure()))


def test_the_ranks_of_torchrun_need_no_imports_either(pytestconfig, tmp_path):
    if pytestconfig.getoption("device") == "cuda":
        pytest.skip("CUDA does not survive a fork")
    script = tmp_path / "rank.py"
    script.write_text("import sys; print('megatron.core' in sys.modules)")
    on_loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = run_forked(["-m", "torch.distributed.run", *on_loopback, script])
    assert (result.returncode, result.stdout) == (0, "True\n")


def test_ranks_that_leave_at_once_do_not_cut_off_those_still_joining(workers, need_devices):
    need_devices(3)
    for _ in range(20):
        assert workers.run(3, dist.get_rank) == [0, 1, 2]


@pytest.mark.parametrize("is_fast", [False, True])
def test_the_default_precision_is_forced_on_ranks_too(workers, need_devices, monkeypatch, is_fast):
    need_devices(2)
    monkeypatch.setenv("BRIDGE_FAST_BF16", str(int(is_fast)))
    assert workers.run(2, is_fast_at_bf16) == [is_fast, is_fast]
