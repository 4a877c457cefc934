"""The kernels that a device picks by itself, against plain references."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch

from bridge.nn.attention import attend, reference_attention
from bridge.nn.compiling import compiled_kernels
from bridge.nn.experts import grouped_linear
from bridge.nn.segments import Segments
from bridge.training.export import export
from bridge.training.overrides import override
from harness.compiling import really_cpu_attention
from harness.marks import slow
from harness.runs import assert_same_run, column, load_plainly


@pytest.fixture
def device(pytestconfig):
    torch.manual_seed(0)
    return torch.device(pytestconfig.getoption("device"))


def assert_close_in_bf16(fast, plain, *inputs):
    """Outputs and gradients, each within 2e-2 of the fp32 result's scale."""
    narrow = [x.bfloat16().requires_grad_() for x in inputs]
    wide = [x.detach().float().requires_grad_() for x in narrow]
    actual, expected = fast(*narrow), plain(*wide)
    upstream = torch.randn_like(actual)
    results = [actual, *torch.autograd.grad(actual, narrow, upstream)]
    references = [expected, *torch.autograd.grad(expected, wide, upstream.float())]
    for result, reference in zip(results, references, strict=True):
        torch.testing.assert_close(result.float(), reference, atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("options", [{}, {"window": 50}, {"causal": False}], ids=str)
@pytest.mark.parametrize(("key_heads", "size"), [(4, 64), (2, 128)])
@pytest.mark.parametrize("compiled", [False, True])
def test_attention_in_bf16(device, options, key_heads, size, compiled):
    segments = Segments.of([1, 130, 7, 300]).to(device)
    inputs = [torch.randn(438, heads, size, device=device) for heads in (4, key_heads, key_heads)]
    fast, plain = (partial(kernel, segments=segments, **options) for kernel in (attend, reference_attention))
    uses_cpu_kernel = compiled and device.type == "cpu"
    with compiled_kernels(compiled), really_cpu_attention() if uses_cpu_kernel else nullcontext():
        assert_close_in_bf16(fast, plain, *inputs)


def test_grouped_products_in_bf16(device):
    counts = torch.tensor([5, 0, 19, 8], device=device)
    inputs = torch.randn(32, 64, device=device) / 4, torch.randn(4, 32, 64, device=device) / 4
    assert_close_in_bf16(
        lambda x, weight: grouped_linear(x, weight, counts),
        lambda x, weight: torch.einsum("ti,toi->to", x, weight.repeat_interleave(counts, 0)),
        *inputs,
    )


@pytest.mark.parametrize("model", ["qwen3", slow("nemotron_h")])
def test_compiled_equals_eager(configure, run, model):
    packs = {"train.micro_batch_tokens": 200}
    assert_same_run(run(configure(packs | {"model.compile": True}, model)), run(configure(packs, model)))


def test_that_comparison_fails_without_a_compiler(configure, run, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(AssertionError, match="nothing compiled has run"):
        run(configure({"model.compile": True, "train.steps": 1}))


@pytest.mark.parametrize("fp8", [None, "tensorwise"])
def test_transformer_engine_shares_checkpoints_with_the_default_backend(configure, run, device, tmp_path, fp8):
    if device.type != "cuda":
        pytest.skip("Transformer Engine needs a GPU")
    pytest.importorskip("transformer_engine")
    config = configure({"model.precision": "bf16", "train.steps": 4})
    run(override(config, {"model": {"backend": "te", "fp8": fp8}, "train.steps": 2}))
    assert column(run(config)) == pytest.approx(column(run(configure({"train.steps": 4}))), rel=2e-2)
    export(config.output, tmp_path / "export")
    assert load_plainly(tmp_path / "export").config.model_type == "llama"
