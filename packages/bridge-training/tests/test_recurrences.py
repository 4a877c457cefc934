"""Mamba's scan and the gated delta rule, against their definitions token by token."""

import importlib.util
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from bridge.errors import ConfigError
from bridge.nn import recurrence
from bridge.nn.chunks import CHUNK
from bridge.nn.delta_rule import DELTA_RULE
from bridge.nn.kernel_checks import plain_kernels
from bridge.nn.segments import Segments
from bridge.nn.state_space import SCAN
from bridge.training.task import create_task
from harness.gradients import with_gradients
from harness.model_types import write_toy

CPU = torch.device("cpu")
both = pytest.mark.parametrize("operator", [SCAN, DELTA_RULE], ids=lambda operator: operator.name)


def by_token(values, log_decay, keys, queries, strength=None):
    """One sequence. With `strength` it is the delta rule, and without it Mamba's scan."""
    heads = values.shape[1]
    keys, queries = (x.repeat_interleave(heads // x.shape[1], 1).float() for x in (keys, queries))
    state = torch.zeros(heads, keys.shape[-1], values.shape[-1])
    outputs = []
    for token, written in enumerate(values.float()):
        state = state * log_decay[token].exp()[:, None, None]
        if strength is not None:
            written = strength[token, :, None] * (written - (keys[token, :, :, None] * state).sum(1))
        state = state + keys[token, :, :, None] * written[:, None]
        outputs.append((queries[token, :, :, None] * state).sum(1))
    return torch.stack(outputs)


def by_definition(inputs, lengths):
    if len(inputs) == 5:
        values, log_decay, queries, keys, strength = inputs
        inputs = [values, log_decay, keys, queries, strength]
    return torch.cat([by_token(*row) for row in zip(*(x.split(lengths) for x in inputs), strict=True)])


def small(operator, tokens):
    torch.manual_seed(0)
    inputs = [torch.randn(tokens, 4, 3), -0.02 * torch.randn(tokens, 4).exp()]
    inputs += [F.normalize(torch.randn(tokens, 2, 5), dim=-1) for _ in range(2)]
    if operator is DELTA_RULE:
        inputs.append(torch.rand(tokens, 4) / 4)
    return [x.requires_grad_() for x in inputs]


@both
@pytest.mark.parametrize("lengths", [[1], [64, 64], [63, 2, 330, 1, 30]], ids=str)
def test_outputs_and_gradients_follow_the_definition(operator, lengths):
    inputs = small(operator, sum(lengths))
    actual = with_gradients(operator(*inputs, segment_ids=Segments.of(lengths).ids), inputs)
    torch.testing.assert_close(actual, with_gradients(by_definition(inputs, lengths), inputs), atol=1e-4, rtol=1e-4)


@both
def test_twice_the_chunks_take_a_fixed_number_of_operations_more(operator):
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            self.count += 1
            return operation(*args, **(kwargs or {}))

    def operations(chunks):
        with Counting() as counting:
            operator.plain(*small(operator, chunks * CHUNK), Segments.of([chunks * CHUNK]).ids)
        return counting.count

    assert operations(64) - operations(32) == operations(16) - operations(8)


@both
def test_one_whole_graph_serves_packs_of_any_length(operator):
    def block(ids, *inputs):
        return operator(*inputs, segment_ids=ids) * 2

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=counter)
    for lengths in ([70, 9], [30], [100, 100, 7]):
        inputs = small(operator, sum(lengths))
        ids = Segments.of(lengths).ids
        expected = with_gradients(block(ids, *inputs), inputs)
        torch.testing.assert_close(with_gradients(compiled(ids, *inputs), inputs), expected)
    assert counter.frame_count == 1


def install_fla(monkeypatch, compute):
    """In place of fla-core, whose kernels need a GPU: `compute` takes a sequence as `by_token` does."""

    def kernel(q, k, v, g, beta=None, *, scale):
        assert q.dtype == k.dtype == v.dtype == torch.bfloat16
        assert beta is not None or q.shape[2] == v.shape[2]  # its scan has no groups of heads
        output = compute(v[0], g[0], k[0], q[0] * scale, None if beta is None else beta[0])
        return output[None].bfloat16(), None

    monkeypatch.setitem(sys.modules, "fla.ops.simple_gla", SimpleNamespace(chunk_simple_gla=kernel))
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=kernel))


@both
def test_a_wrong_kernel_stops_the_run_and_names_its_key(operator, monkeypatch):
    monkeypatch.setattr(recurrence, "_TRIAL_LENGTHS", (20, 1, 15))
    install_fla(monkeypatch, by_token)
    operator.check(CPU)
    install_fla(monkeypatch, lambda values, log_decay, *rest: by_token(values, log_decay.clamp(min=-0.1), *rest))
    with pytest.raises(ConfigError, match=r"fla-core's .* model\.plain_kernels=scan"):
        operator.check(CPU)


@both
def test_the_check_does_not_set_off_the_recomputation_of_its_block(operator, monkeypatch):
    monkeypatch.setattr(operator, "with_fla", operator.plain)
    calls = []

    def block(x):
        calls.append(x)
        if len(calls) == 1:
            operator.check(CPU)
        return x.square()

    x = torch.full((2,), 3.0, requires_grad=True)
    output = checkpoint(block, x, use_reentrant=False)
    assert len(calls) == 1
    assert torch.autograd.grad(output.sum(), x)[0].tolist() == [6, 6]


@both
@pytest.mark.parametrize("plain", [[], ["scan"]])
def test_both_forms_run_on_cuda_tensors_without_a_host_wait(operator, plain, monkeypatch):
    """A fake tensor has no values for the host to read, and refuses to meet a tensor of another device."""
    calls = []
    install_fla(monkeypatch, lambda values, *_: calls.append("fla") or values)
    monkeypatch.setattr(recurrence, "has_fla", lambda device: device.type == "cuda")
    monkeypatch.setattr(operator, "_checked_devices", set())
    monkeypatch.setattr(operator, "check", lambda device: calls.append("check"))
    examples = operator._trial(200, CPU)
    with FakeTensorMode(), plain_kernels(plain):
        inputs = [torch.empty(x.shape, dtype=x.dtype, device="cuda") for x in examples]
        for _ in range(2):
            output = operator._forward(inputs, torch.zeros(200, dtype=torch.long, device="cuda"))
    assert (output.shape, output.dtype, output.device.type) == (examples[0].shape, torch.bfloat16, "cuda")
    assert calls == ([] if plain else ["check", "fla", "fla"])


@pytest.mark.parametrize(
    ("generation", "triton", "is_used"),
    [(7, "3.9.0", False), (8, "3.6.0", True), (9, "3.6.0", False), (9, "3.10.0", True)],
)
def test_fla_is_used_where_it_works(monkeypatch, generation, triton, is_used):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 0))
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__=triton))
    assert recurrence.has_fla.__wrapped__(torch.device("cuda")) == is_used


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "qwen3_next", "lara_mini"])
def test_transformers_delta_nets_take_the_pack_as_it_is(configure, tmp_path, model_type, monkeypatch):
    """The probe packs a model only if that gives what transformers' own code gives for each row."""
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {model_type}")
    calls = []
    plain = DELTA_RULE.plain
    monkeypatch.setattr(DELTA_RULE, "plain", lambda *inputs: calls.append(1) or plain(*inputs))
    task = create_task(configure({"model.source": write_toy(tmp_path / "toy", model_type)}))
    assert task.spec.is_packed, task.spec.abilities.reason
    assert calls
