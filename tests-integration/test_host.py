"""The host must stay ahead of a GPU: it compiles nothing after the first step, and waits only for a step's metrics."""

import pytest
import torch

from bridge.nn.segments import Segments
from bridge.training.callbacks import Callback
from bridge.training.overrides import override
from bridge.training.recipes import load_config
from bridge.training.train import train
from harness.graphs import CountGraphs, CountWaits
from harness.marks import slow
from harness.model_types import write_toy
from harness.runs import assert_same_run, read_metrics

LORA = {"lora.rank": 4}
AS_IT_IS = ["qwen3_5_text", "qwen3_next", "gpt_oss"]
FP8_DIFFERS = pytest.mark.xfail(reason="compiled and eager FP8 losses differ by 1e-3 after three steps", strict=True)
CASES = [
    ("llama-biases", LORA),
    ("gpt2", {}),
    slow("qwen3", {}),
    slow("qwen3", {"model.recompute": "keep_attention", "model.offload": True}),
    slow("llama", LORA | {"model.quantize": "nf4", "lora.dora": True}),
    pytest.param("llama", {"model.fp8": "rowwise"}, marks=[pytest.mark.slow, FP8_DIFFERS]),
    slow("gemma2", LORA),
    slow("mixtral", {}),
    slow("mixtral", LORA | {"lora.targets": "all-linear,experts", "model.quantize": "nf4"}),
    slow("qwen3_moe", {"model.backend": "transformers", "model.recompute": True}),
    slow("nemotron_h", {}),
    *(slow(name, {}) for name in AS_IT_IS),
    *(slow(f"{name}-tiny", {}) for name in ("wan", "flux", "bagel", "omni")),
]


@pytest.fixture
def changing_packs(configure, tmp_path):
    def config(model, changes):
        if model in AS_IT_IS:
            return configure({"train.micro_batch_tokens": 200, "model.source": write_toy(tmp_path / "toy", model)})
        if not model.endswith("-tiny"):
            return configure({"train.micro_batch_tokens": 200} | changes, model)
        quiet = {"logging.tensorboard": False, "train.preview": [], "model.compile": False}
        return load_config(model, {"train.steps": 4, "model.precision": "fp32", "output": tmp_path / "eager"} | quiet)

    return config


@pytest.mark.parametrize(("model", "changes"), CASES, ids=str)
def test_blocks_compile_whole_and_once_and_the_host_waits_once(changing_packs, tmp_path, model, changes):
    eager = changing_packs(model, changes)
    waits = CountWaits()
    train(eager, [waits])
    assert [len(lines) for lines in waits.by_step[1:]] == [1] * (eager.train.steps - 1), waits.by_step

    compiled = override(eager, {"model.compile": True, "output": tmp_path / "compiled"})
    graphs = CountGraphs()
    with graphs.watching():
        train(compiled, [graphs])
    first, *later = graphs.by_step
    assert first
    assert not any(later), graphs.by_step
    assert not graphs.breaks
    assert_same_run(read_metrics(compiled.output), read_metrics(eager.output))


def test_the_count_sees_each_kind_of_wait(configure):
    class Waiting(Callback):
        def before_update(self, state):
            weight = next(state.model[0].parameters()).detach() * 2
            Segments.of([2, 3]).boundaries.tolist()  # on the host
            weight.sum().item()
            weight[0].tolist()
            weight.nonzero()
            weight[weight > 0]
            torch.arange(len(weight), device=weight.device).repeat_interleave(weight[:, 0].abs().long())

    waits = CountWaits()
    train(configure({"train.steps": 1}), [waits, Waiting()])
    assert len([line for line in waits.by_step[0] if line.startswith("before_update")]) == 5
