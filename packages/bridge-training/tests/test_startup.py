"""What a fresh `bridge` process imports. The time that this saves is measured in tools/benchmarks/startup.py."""

import gc
import json
import subprocess
import sys

import pytest
import torch

from bridge.training import startup

# Its exit handler stands for those of libraries, which must run however the command ends.
COMMAND = """
import atexit, gc, json, pathlib, sys
from bridge.training import cli, startup

def report():
    facts = {"modules": list(sys.modules), "frozen": gc.get_freeze_count(), "collects": gc.isenabled()}
    pathlib.Path("facts.json").write_text(json.dumps(facts))

startup.own_process()
atexit.register(report)
cli.main()
"""
SIBLINGS = {"bridge.diffusion", "bridge.models.bagel", "bridge.models.vlm", "bridge.inspect.tracing", "diffusers"}


def fresh_process(folder, *arguments):
    command = [sys.executable, "-c", COMMAND, *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    assert (result.returncode, result.stderr) == (0, "")
    facts = json.loads((folder / "facts.json").read_text())
    assert facts["collects"]
    assert facts["frozen"] > 100_000
    return result.stdout, set(facts["modules"])


def test_check_imports_neither_megatron_nor_the_compiler(tmp_path):
    output, modules = fresh_process(tmp_path, "check", "sft-tiny", "--json")
    assert json.loads(output)["trainable_parameters"] > 0
    assert "bridge.models.language.task" in modules
    assert modules & {"megatron.core", "megatron.energon", "torch._inductor.compile_fx", "wandb", *SIBLINGS} == set()


@pytest.mark.slow
def test_an_eager_run_does_not_import_the_compiler(tmp_path):
    output, modules = fresh_process(tmp_path, "train", "sft-tiny", "train.steps=1")
    assert "step 1/1" in output
    assert "megatron.core" in modules
    assert modules & {"megatron.energon", "torch._inductor.compile_fx", *SIBLINGS} == set()


def test_a_program_that_imports_bridge_keeps_its_garbage_collector():
    with startup.importing():
        assert gc.isenabled()


def test_only_megatrons_functions_are_compiled_late_and_they_keep_their_options(monkeypatch):
    compiled = []

    def compile_now(function, **options):
        compiled.append((function.__name__, options))
        return lambda value: function(value) + 1

    def theirs(value):
        return 2 * value

    def mine(value):
        return value

    theirs.__module__ = "megatron.core.activations"
    monkeypatch.setattr(torch, "compile", compile_now)
    monkeypatch.setattr(startup, "_is_owned", True)
    with startup.deferring_megatron_compiles(is_run_compiled=False):
        late = torch.compile(fullgraph=True)(theirs)
        torch.compile(mine)
    assert torch.compile is compile_now
    assert compiled == [("mine", {})]
    assert (late(1), late(2)) == (3, 5)
    assert compiled == [("mine", {}), ("theirs", {"fullgraph": True})]
