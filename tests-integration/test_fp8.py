"""`model.fp8=rowwise`, which a CPU emulates."""

import pytest
import torch

from bridge.nn import fp8
from bridge.nn.product import ProductForm, product
from bridge.training.overrides import override
from harness import bagel, diffusion
from harness.marks import slow
from harness.pipelines import toy_config
from harness.runs import assert_same_run, column

FP8 = {"model.fp8": "rowwise"}


def fp8_linear(x, weight):
    return product(x, weight, len(weight), ProductForm(is_fp8=True))


def operands():
    generator = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-3, 3, 21)[:, None]  # one scale for all tokens would round the small ones to zero
    x = (torch.randn(21, 64, generator=generator) * sizes).requires_grad_()
    return x, torch.randn(32, 64, generator=generator).requires_grad_()


def test_the_emulation_is_what_torchs_own_kernel_computes():
    x, weight = (fp8.quantise_rows(operand.detach()) for operand in operands())
    try:
        native = fp8.native_product(x, weight)
    except RuntimeError:
        pytest.skip("this version of torch has no scale for each row on a CPU")
    emulated = fp8.emulated_product(x, weight)
    assert ((native - emulated).norm(dim=1) / emulated.norm(dim=1)).max() < 0.01


def test_every_token_is_near_the_exact_product_whatever_its_neighbours():
    x, weight = operands()
    upstream = torch.randn(21, 32, generator=torch.Generator().manual_seed(1))
    output, exact = fp8_linear(x, weight), x @ weight.T
    gradients, exact_gradients = (torch.autograd.grad(each, (x, weight), upstream) for each in (output, exact))
    for actual, expected in ((output, exact), (gradients[0], exact_gradients[0])):
        errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
        assert 0.01 < errors.min() < errors.max() < 0.06
    torch.testing.assert_close(gradients[1], exact_gradients[1])
    torch.testing.assert_close(fp8_linear(x[:3], weight), output[:3])


@pytest.mark.parametrize("is_backward", [False, True])
def test_a_frozen_weight_that_is_quantised_once_gives_the_same_bits(is_backward):
    x, weight = (operand.detach() for operand in operands())
    held = fp8.Fp8Weight(weight)
    given, width = (x[:, :32], 64) if is_backward else (x, 32)
    expected = fp8.product_with(given, weight, None, is_backward, width)
    assert torch.equal(fp8.product_with(given, held.codes, held.scales, is_backward, width), expected)
    assert held.codes.nbytes == weight.bfloat16().nbytes


def assert_near_but_rounded(steps, exact):
    assert column(steps) == pytest.approx(column(exact), rel=0.02)
    assert column(steps, "grad_norm") == pytest.approx(column(exact, "grad_norm"), rel=0.1)
    assert steps[0]["loss"] != exact[0]["loss"]


@pytest.mark.parametrize(
    ("model", "ranks", "changes"),
    [
        ("llama-biases", 2, {"parallel.tensor": 2}),
        ("gpt2", 1, {"lora.rank": 4}),
        slow("mixtral", 2, {"parallel.shard": True, "model.recompute": True}),
        slow("gemma2", 1, {"model.compile": True}),
        slow("llama", 1, {"model.compile": True, "lora.rank": 4}),
    ],
)
def test_a_language_model_follows_its_exact_run(configure, run, model, ranks, changes):
    exact = configure(changes | {"model.compile": False}, model)
    assert_near_but_rounded(run(configure(changes | FP8, model), ranks), run(exact, ranks))


def test_packing_and_data_parallelism_do_not_change_the_first_step(configure, run):
    settings = FP8 | {"train.steps": 1}
    assert_same_run(run(configure(settings | {"data.pack": False}), ranks=2), run(configure(settings)))


@pytest.mark.parametrize("name", ["qwen-image", *map(slow, ["wan", "flux", "bagel", "wan2.2", "kontext", "flux2"])])
def test_a_model_that_draws_follows_its_exact_run(run, tmp_path, name):
    if name == "bagel":
        exact = bagel.tiny_config(tmp_path / "exact", {"train.steps": 2})
    else:
        configured = diffusion.tiny_config if name in ("wan", "flux") else toy_config
        exact = configured(name, tmp_path / "exact", {"train.steps": 2})
    assert_near_but_rounded(run(override(exact, FP8 | {"output": tmp_path / "fp8"})), run(exact))
