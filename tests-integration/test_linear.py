"""Bridge's linear layer and head against the libraries' own layers, with adapters and gradients left to autograd."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from bridge.nn.linear import take_over
from bridge.nn.lora import Host, LoraSettings, add_adapters
from bridge.nn.pieces import in_sequence, whole
from bridge.training.callbacks import Callback
from bridge.training.train import train
from harness.marks import slow
from harness.runs import assert_same_run, read_metrics

LORA = {"lora.rank": 4, "lora.alpha": 6}
SOME = LORA | {"lora.targets": "q_proj,v_proj,up_proj,down_proj"}
TENSOR = {"parallel.tensor": 2}
COMPILED = {"model.compile": True}
OVERLAP = {"parallel.overlap": True}


@pytest.mark.parametrize(
    ("model", "ranks", "changes"),
    [
        ("llama-biases", 2, TENSOR | SOME | {"lora.dora": True}),
        ("qwen3", 2, OVERLAP),
        ("gpt2", 1, {}),
        slow("llama-biases", 1, SOME | {"lora.dropout": 0.3, "model.dropout": True}),
        slow("llama-biases", 2, TENSOR | COMPILED),
        slow("llama-biases", 2, TENSOR | COMPILED | LORA),
        slow("qwen3", 2, OVERLAP | COMPILED),
        slow("qwen3", 2, {"parallel.pipeline": 2} | COMPILED),
        slow("qwen3", 2, {"parallel.shard": True} | COMPILED),
        slow("mixtral", 2, {"parallel.expert": 2} | COMPILED),
        slow("gpt2", 1, LORA | COMPILED),
    ],
    ids=str,
)
def test_a_run_equals_the_plain_form(configure, run, model, ranks, changes):
    changes = changes | {"train.micro_batch_tokens": 200}
    plain = configure(changes | {"model.plain_kernels": "linear", "model.compile": False}, model)
    assert_same_run(run(configure(changes, model), ranks), run(plain, ranks))


@pytest.mark.slow
def test_one_process_compiles_anew_for_another_layout(configure, run):
    expected = run(configure({}, "qwen3"))
    for layout in ({}, {"parallel.context": 2}, {}):
        assert_same_run(run(configure(layout | COMPILED, "qwen3"), 2), expected)


class Written(TorchDispatchMode):
    """The shape of each result, and the operation that wrote it."""

    def __init__(self):
        super().__init__()
        self.results = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not operation.is_view and "empty" not in operation.__name__:
            self.results.append((tuple(result.shape), operation.overloadpacket.__name__))
        return result

    def of_shape(self, *shape):
        return [name for written, name in self.results if written == shape]


def test_only_products_write_the_output_and_the_large_gradients():
    host = Host(nn.Linear(24, 40, bias=False))
    add_adapters(host, in_sequence([whole("layer.weight", (40, 24))]), lambda _: True, LoraSettings(4, 2.0))
    take_over(host, accumulates=True)
    weight = host.module.weight
    weight.main_grad = torch.ones_like(weight)
    x = torch.randn(7, 24, requires_grad=True)
    upstream = torch.randn(7, 40)
    with Written() as written:
        host.module(x).backward(upstream)
    assert written.of_shape(7, 40) == written.of_shape(7, 24) == ["mm", "addmm_"]
    assert written.of_shape(40, 24) == ["addmm_"]
    assert weight.grad is None
    torch.testing.assert_close(weight.main_grad, 1 + upstream.T @ x.detach())


def test_a_weight_that_is_also_read_directly_keeps_that_gradient():
    host = Host(nn.Linear(3, 2, bias=False))
    take_over(host, accumulates=True)
    weight = host.module.weight
    weight.main_grad = torch.zeros_like(weight)
    (host.module(torch.ones(1, 3)).sum() + 5 * weight.sum()).backward()
    assert (weight.main_grad + weight.grad).unique().tolist() == [6]


@pytest.mark.parametrize("compiled", [False, slow(True)])
def test_a_callbacks_hook_on_a_weight_still_gets_and_changes_its_gradient(configure, compiled):
    class Silence(Callback):
        def on_train_start(self, state):
            for parameter in state.model[0].parameters():
                parameter.register_hook(torch.zeros_like)

    config = configure({"train.steps": 1, "model.compile": compiled})
    train(config, [Silence()])
    assert read_metrics(config.output)[0]["grad_norm"] == 0
