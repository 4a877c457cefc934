"""The one-pass update against torch's AdamW, and the rounding of a bf16 state."""

import pytest
import torch
from torch._inductor import metrics
from torch._subclasses import FakeTensorMode

from bridge.errors import ConfigError
from bridge.nn import adam
from bridge.nn.adam import AdamState, AdamStep, noise_grids, round_stochastically, update_exactly, update_rounding
from bridge.nn.compiling import compiled_kernels
from bridge.nn.kernel_checks import plain_kernels
from bridge.nn.pieces import share, whole
from harness.compiling import really_compiled

CPU = torch.device("cpu")


def step(number, lr=1e-2):
    return AdamStep(number, lr, weight_decay=0.1, betas=(0.9, 0.999), eps=1e-8, gradient_scale=0.5)


def new_state(weight):
    return AdamState(weight.clone(), torch.zeros_like(weight, dtype=torch.float32), weight * 0, weight * 0)


def in_torch(weight, gradients, lr=1e-2):
    parameter = weight.float().clone().requires_grad_()
    optimizer = torch.optim.AdamW([parameter], lr, weight_decay=0.1, foreach=False)
    for gradient in gradients:
        parameter.grad = gradient * 0.5
        optimizer.step()
    return parameter.detach(), optimizer.state[parameter]


def rounded_run(weight, gradients, pieces, lr=1e-2):
    state = new_state(weight.flatten())
    for number, gradient in enumerate(gradients, 1):
        state.gradient.copy_(gradient.flatten())
        update_rounding(state, noise_grids(pieces, 0, CPU), step(number, lr))
        assert not state.gradient.any()
    return state


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_update_is_adamw(is_compiled, monkeypatch):
    monkeypatch.setattr(adam, "_COMPILED_VALUES", 384)
    for size in (1000, 77):
        weight = torch.randn(size)
        gradients = torch.randn(3, size)
        state = new_state(weight)
        copy = weight.bfloat16()
        for number, gradient in enumerate(gradients, 1):
            state.gradient.add_(gradient)
            with compiled_kernels(is_compiled):
                update_exactly(state, copy, step(number))
        expected, moments = in_torch(weight, gradients)
        torch.testing.assert_close(state.weight, expected)
        torch.testing.assert_close(state.exp_avg, moments["exp_avg"])
        torch.testing.assert_close(state.exp_avg_sq, moments["exp_avg_sq"], atol=0, rtol=1e-5)
        assert torch.equal(copy, state.weight.bfloat16())
        assert not state.gradient.any()


def test_the_compiled_rounding_is_the_eager_one_with_one_graph_for_all_sizes_and_steps(monkeypatch):
    monkeypatch.setattr(adam, "_COMPILED_VALUES", 1500)
    graphs = []
    for shape in [(50, 40), (64, 64), (7, 300)]:
        weight = torch.randn(shape).bfloat16()
        gradients = torch.randn(2, *shape)
        with compiled_kernels(True), really_compiled():
            compiled = rounded_run(weight, gradients, [whole("w", shape)])
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
        for found, expected in zip(compiled, rounded_run(weight, gradients, [whole("w", shape)]), strict=True):
            assert (found != expected).float().mean() < 2e-3  # fp32's last bit may tip a value the other way
    assert len(set(graphs)) == 1


@pytest.mark.slow
def test_each_update_is_compiled_to_one_loop_and_a_fill_of_zeros():
    torch._dynamo.reset()
    with torch._inductor.config.patch(force_disable_caches=True), compiled_kernels(True):
        metrics.reset()
        update_exactly(new_state(torch.ones(100)), torch.ones(100).bfloat16(), step(1))
        assert metrics.generated_kernel_count <= 2
        rounded_run(torch.ones(9, 40).bfloat16(), torch.ones(1, 9, 40), [whole("w", (9, 40))])
        assert metrics.generated_kernel_count <= 4


def test_rounding_is_unbiased_over_all_noise():
    values = torch.tensor([1.001, -1.001, 3e-20, 0.0, 2.0, -123.456])
    rounded = round_stochastically(values[:, None], torch.arange(1 << 16))
    assert torch.equal(rounded, rounded.bfloat16().float())
    assert torch.equal(rounded.double().mean(1), values.double())


def test_rounding_keeps_what_is_not_finite():
    values = torch.tensor([0x7FFFFFFF, 0x7F800000], dtype=torch.int32).view(torch.float32)  # a GPU's NaN, and infinity
    rounded = round_stochastically(values, torch.tensor(0xFFFF))
    assert rounded[0].isnan()
    assert rounded[1] == torch.inf


def test_updates_far_below_the_spacing_of_bf16_add_up():
    weight = torch.ones(100, 200).bfloat16()
    gradients = torch.ones(100, 100, 200)
    state = rounded_run(weight, gradients, [whole("w", weight.shape)], lr=1e-4)
    expected, moments = in_torch(weight, gradients, lr=1e-4)
    assert (1 - state.weight.float().mean()).item() == pytest.approx(1 - expected.mean().item(), rel=0.02)
    assert state.exp_avg_sq.float().mean().item() == pytest.approx(moments["exp_avg_sq"].mean().item(), rel=1e-3)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_value_is_rounded_alike_however_its_tensor_is_divided(axis, monkeypatch):
    weight = torch.randn(4, 6, 10).bfloat16()
    gradients = torch.randn(2, 4, 6, 10)
    source = whole("w", weight.shape)
    expected = rounded_run(weight, gradients, [source]).weight.view(weight.shape)
    assert not torch.equal(rounded_run(weight, gradients, [whole("v", weight.shape)]).weight, expected.flatten())

    monkeypatch.setattr(adam, "_EAGER_VALUES", {"cpu": 20})
    half = share(source, axis, 1, 2)
    boxes = [*half.within(0, 37), *half.within(37, 120)]  # the optimizer's shares ignore rows
    found = rounded_run(weight[half.box], [gradient[half.box] for gradient in gradients], boxes)
    assert torch.equal(found.weight, expected[half.box].flatten())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wrong_kernel_stops_the_run_and_names_its_key(dtype, monkeypatch):
    adam.check_update.__wrapped__(CPU, dtype)

    def with_wrong_rates(function):
        return lambda state, other, coefficients, *key: function(state, other, coefficients * 1.01, *key)

    monkeypatch.setattr(adam, "_compiled", with_wrong_rates)
    with pytest.raises(ConfigError, match=r"AdamW differs .* model\.plain_kernels=optimizer"):
        adam.check_update.__wrapped__(CPU, dtype)


@pytest.mark.parametrize("plain", [[], ["optimizer"]])
def test_both_updates_run_on_cuda_tensors_without_a_host_wait(plain, monkeypatch):
    """A fake tensor has no values for the host to read, and refuses to meet a tensor of another device."""
    checked = []
    monkeypatch.setattr(adam, "check_update", lambda device, dtype: checked.append(dtype))
    monkeypatch.setattr(adam, "_compiled", lambda function: function)
    monkeypatch.setattr(adam, "send", lambda tensor, device: tensor.to(device))
    with FakeTensorMode(), compiled_kernels(True), plain_kernels(plain):
        weight = torch.empty(60, device="cuda")
        update_exactly(new_state(weight), weight.bfloat16(), step(1))
        update_rounding(new_state(weight.bfloat16()), noise_grids([whole("w", (6, 10))], 0, weight.device), step(1))
    adam._step_tensors.cache_clear()
    assert checked == ([] if plain else [torch.float32, torch.bfloat16])
