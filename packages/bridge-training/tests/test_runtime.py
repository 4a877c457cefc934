import sys

import pytest
import torch
from megatron.core.pipeline_parallel import schedules

from bridge.training.callbacks import Callback
from bridge.training.runtime import cpu
from bridge.training.train import train
from harness.runs import read_metrics


def test_only_megatron_sees_the_stand_in_and_only_meanwhile():
    late = "megatron.core.tensor_parallel.data"
    sys.modules.pop(late, None)
    with cpu.adapted():
        for module in (schedules, __import__(late, fromlist=["torch"])):
            assert module.torch.zeros(1, device="cuda", pin_memory=True).device == module.torch.device("cuda", 0)
            assert isinstance(module.torch.cuda.current_device(), module.torch.device)
        with pytest.raises((RuntimeError, AssertionError)):
            torch.zeros(1, device="cuda")
    assert schedules.torch is torch
    assert sys.modules[late].torch is torch


def test_a_run_leaves_torch_as_it_was(configure):
    class Look(Callback):
        def on_step_end(self, state):
            self.methods = {"type", "cuda"} & vars(torch.Tensor).keys()

    train(configure(), [look := Look()])
    assert look.methods == set()
    assert not torch.distributed.is_initialized()


def test_without_a_compiler_it_says_so_once_and_runs(configure, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    config = configure({"model.compile": True})
    train(config)
    assert len(read_metrics(config.output)) == 3
    assert capsys.readouterr().out.count("no C++ compiler found") == 1
