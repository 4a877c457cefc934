"""Routing to experts and their products, against each token's experts taken one by one."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode

from bridge.errors import ConfigError
from bridge.nn import experts
from bridge.nn.experts import grouped_linear
from bridge.nn.kernel_checks import plain_kernels
from bridge.nn.routing import run_experts
from harness.gradients import with_gradients

EXPERTS = 5


def routed(x, weights, stack, chosen):
    return run_experts(x, chosen, weights, EXPERTS, lambda rows, counts: grouped_linear(rows, stack, counts).tanh())


def by_definition(x, weights, stack, chosen):
    return (torch.einsum("ti,tkoi->tko", x, stack[chosen]).tanh() * weights[..., None]).sum(1)


def assert_routes_as_defined(function, tokens, choices):
    torch.manual_seed(tokens)
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(tokens, 8), (tokens, choices), (EXPERTS, 6, 8)]]
    chosen = torch.rand(tokens, EXPERTS - 1).topk(choices).indices  # the last expert gets no rows
    actual = with_gradients(function(*inputs, chosen), inputs)
    torch.testing.assert_close(actual, with_gradients(by_definition(*inputs, chosen), inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("tokens", "choices"), [(1, 1), (40, 1), (40, 3)])
def test_outputs_and_gradients_follow_the_definition(tokens, choices):
    assert_routes_as_defined(routed, tokens, choices)


def test_one_whole_graph_serves_packs_of_any_length():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(routed, fullgraph=True, dynamic=True, backend=counter)
    for tokens in (40, 17, 300):
        assert_routes_as_defined(compiled, tokens, 3)
    assert counter.frame_count == 1


def test_a_wrong_kernel_stops_the_run_and_names_its_key(monkeypatch):
    """torch has the grouped product for CPUs too."""
    experts.check_grouped_products.__wrapped__(torch.device("cpu"))
    grouped = torch._grouped_mm
    monkeypatch.setattr(torch, "_grouped_mm", lambda left, right, offs: grouped(left, right, offs=offs // 8 * 8))
    with pytest.raises(ConfigError, match=r"grouped product differs .* model\.plain_kernels=experts"):
        experts.check_grouped_products.__wrapped__(torch.device("cpu"))


def test_on_hopper_the_host_does_not_wait(monkeypatch):
    """A fake tensor has no values for the host to read, and refuses to meet a tensor of another device."""
    checked = []
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    monkeypatch.setattr(experts, "check_grouped_products", checked.append)
    with FakeTensorMode():
        x = torch.empty(40, 64, dtype=torch.bfloat16, device="cuda")
        stack = x.new_empty(EXPERTS, 32, 64)
        chosen = x.new_zeros(40, 2, dtype=torch.long)

        def all_three_products(rows, counts):
            output = experts.expert_outputs(rows, stack, counts)
            assert experts.expert_outputs(output, stack.mT, counts).shape == rows.shape
            assert experts.expert_weight_gradient(output, rows, counts).stride() == stack.stride()
            return output

        assert run_experts(x, chosen, chosen.float(), EXPERTS, all_three_products).shape == (40, 32)
        with plain_kernels(["experts"]), pytest.raises(RuntimeError):
            run_experts(x, chosen, chosen.float(), EXPERTS, all_three_products)  # the plain form reads the counts
    assert {device.type for device in checked} == {"cuda"}
