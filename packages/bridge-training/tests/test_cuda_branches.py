"""The code that only a GPU runs, on fake CUDA tensors. torch checks each call's devices, types, shapes and layouts.

Reading a fake tensor's value is an error, so these tests also show that no kernel makes the host wait.
"""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from bridge.assembly import compiling
from bridge.errors import ConfigError
from bridge.nn import accumulation, fp8, gpu_attention
from bridge.nn.attention_problem import Attended, AttentionProblem
from bridge.nn.compiling import are_kernels_compiled
from bridge.nn.functional import swiglu
from bridge.nn.gpu_attention import CudnnAttention, FlashAttention
from bridge.nn.kernel_checks import plain_kernels, require_agreement
from bridge.nn.segments import Segments, lengths_of
from bridge.nn.tiled_attention import TiledAttention

CUDNN_FORWARD = torch.ops.aten._cudnn_attention_forward.default
CUDNN_BACKWARD = torch.ops.aten._cudnn_attention_backward.default


def on_gpu(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def problem_on_gpu(lengths, key_lengths=None, causal=True, window=None):
    key_lengths = key_lengths or lengths
    boundaries = on_gpu(len(lengths) + 1, dtype=torch.int32)
    return AttentionProblem(tuple(lengths), tuple(key_lengths), boundaries, boundaries, causal, window, 0.1, None)


class Calls(TorchDispatchMode):
    """Notes attention's calls, with shapes in place of tensors, and answers those that have no fake kernel."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        names = [argument.name for argument in operation._schema.arguments]
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        if "attention" in operation.__name__:
            self.seen.append((operation, tree_map_only(torch.Tensor, lambda x: tuple(x.shape), given)))
        if operation == CUDNN_FORWARD:
            return self.cudnn_forward(**given)
        if operation == CUDNN_BACKWARD:
            return self.cudnn_backward(**given)
        return operation(*args, **(kwargs or {}))

    def cudnn_forward(self, query, cum_seq_q, cum_seq_k, max_q, max_k, **_):
        log_total = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
        unused = query.new_empty(0)
        return torch.empty_like(query), log_total, cum_seq_q, cum_seq_k, max_q, max_k, unused, unused, unused

    def cudnn_backward(self, query, key, value, logsumexp, **_):
        assert logsumexp.shape == (query.shape[1], len(query))
        return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)


def both_passes(kernel, problem):
    query = on_gpu(sum(problem.lengths), 8, 64)
    key = on_gpu(sum(problem.key_lengths), 2, 64)
    attended = kernel.forward(query, key, key, problem)
    gradients = kernel.backward(query, query, key, key, attended, problem)
    assert [x.shape for x in (*attended, *gradients)] == [query.shape, (len(query), 8), query.shape, *[key.shape] * 2]
    assert all(x.is_cuda for x in (*attended, *gradients))


@pytest.mark.parametrize("options", [{}, {"window": 4}, {"key_lengths": [9, 11]}, {"causal": False}], ids=str)
def test_flash_attention_gets_grouped_heads_as_they_are(options):
    with FakeTensorMode(), Calls() as calls:
        both_passes(FlashAttention(), problem_on_gpu([5, 11], **options))
    assert [given["key"][1] for _, given in calls.seen] == [2, 2]


def test_cudnn_meets_few_shapes_over_many_packs():
    draw = random.Random(0)
    with FakeTensorMode(), Calls() as calls:
        for _ in range(60):
            ends = sorted(draw.sample(range(1, 15_000), draw.randint(0, 5)))
            ends.append(draw.randint(15_500, 16_384))
            both_passes(CudnnAttention(), problem_on_gpu([end - start for start, end in pairwise([0, *ends])]))
    plans = {str(given) for operation, given in calls.seen if operation == CUDNN_FORWARD}
    assert 1 < len(plans) <= 8
    assert {given["key"][1] for _, given in calls.seen} == {2}


class PlainCudnn(Calls):
    """Answers cuDNN's calls by the plain form, and leaves NaN wherever no segment lies."""

    def _real(self, cum_seq_q, cum_seq_k, scale, is_causal=False, **_):
        lengths, key_lengths = (tuple(filter(None, lengths_of(each))) for each in (cum_seq_q, cum_seq_k))
        return AttentionProblem(lengths, key_lengths, cum_seq_q, cum_seq_k, is_causal, None, scale, None)

    def _padded(self, x, like):
        return torch.cat([x, x.new_full((len(like) - len(x), *x.shape[1:]), torch.nan)])

    def cudnn_forward(self, query, key, value, **given):
        problem = self._real(**given)
        tokens, keys = sum(problem.lengths), sum(problem.key_lengths)
        results = TiledAttention().forward(query[:tokens], key[:keys], value[:keys], problem)
        output, log_total = (self._padded(x, query) for x in results)
        return output, log_total.T, *super().cudnn_forward(query, **given)[2:]

    def cudnn_backward(self, grad_out, query, key, value, out, logsumexp, **given):
        problem = self._real(**given)
        tokens, keys = sum(problem.lengths), sum(problem.key_lengths)
        attended = Attended(out[:tokens], logsumexp.T[:tokens])
        real = grad_out[:tokens], query[:tokens], key[:keys], value[:keys]
        return tuple(map(self._padded, TiledAttention().backward(*real, attended, problem), (query, key, value)))


def small_call(causal):
    boundaries = Segments.of([3]).boundaries
    problem = AttentionProblem((3,), (3,), boundaries, boundaries, causal, None, 0.1, None)
    return torch.empty(3, 4, 16, dtype=torch.bfloat16), torch.empty(3, 2, 16, dtype=torch.bfloat16), problem


@pytest.mark.parametrize("causal", [True, False])
def test_padding_for_cudnn_changes_no_result(causal):
    with PlainCudnn() as calls:
        gpu_attention.compare_with_plain_form(CudnnAttention(), *small_call(causal))
    assert [(given["query"][0], given["cum_seq_q"]) for _, given in calls.seen] == [(224, (5,))] * 2  # of 217 in 3


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_a_wrong_attention_kernel_stops_the_run_and_names_its_key(fault):
    class SeesTheFuture(TiledAttention):
        def forward(self, *arguments):
            return super().forward(*arguments[:-1], replace(arguments[-1], causal=fault != "forward"))

        def backward(self, *arguments):
            return super().backward(*arguments[:-1], replace(arguments[-1], causal=fault != "backward"))

    with pytest.raises(ConfigError, match=r"flash attention differs .* Set model\.plain_kernels=attention"):
        gpu_attention.compare_with_plain_form(SeesTheFuture(), *small_call(True))


def test_a_kernel_that_gives_nan_is_wrong():
    with pytest.raises(ConfigError, match="Set key=value"):
        require_agreement("it", [torch.tensor([torch.nan])], [torch.ones(1)], "key=value")


@pytest.fixture
def hopper(monkeypatch):
    """Gives the names of the kernels that have been compared with their plain form."""
    compared = []
    monkeypatch.setattr(gpu_attention, "_generation", lambda device: 9)
    monkeypatch.setattr(gpu_attention, "_has_cudnn_kernel", lambda device: True)
    monkeypatch.setattr(gpu_attention, "_compared", set())
    monkeypatch.setattr(gpu_attention, "compare_with_plain_form", lambda kernel, *_: compared.append(type(kernel)))
    return compared


@pytest.mark.parametrize(
    ("lengths", "options", "size", "plain", "expected"),
    [
        ([600] * 7, {}, 128, [], FlashAttention),
        ([4096, 30], {}, 128, [], CudnnAttention),
        ([32_760], {"causal": False}, 128, [], CudnnAttention),
        ([32_760], {"causal": False, "key_lengths": [40]}, 128, [], FlashAttention),
        ([4096], {"window": 1024}, 128, [], FlashAttention),
        ([4096], {"key_lengths": [5000]}, 128, [], FlashAttention),
        ([4096], {}, 256, [], FlashAttention),
        ([4096], {}, 128, ["cudnn"], FlashAttention),
        ([4096], {}, 128, ["attention"], None),
        ([4096], {}, 512, [], None),
    ],
)
def test_which_kernel_takes_which_shape(hopper, lengths, options, size, plain, expected):
    with FakeTensorMode(), plain_kernels(plain):
        query = on_gpu(sum(lengths), 2, size)
        problem = problem_on_gpu(lengths, **options)
        assert gpu_attention.has_gpu_kernel(query, problem) == (expected is not None)
        if expected is not None:
            assert type(gpu_attention.gpu_kernel_for(query, query, problem)) is expected


def test_the_first_pack_compares_both_kernels_and_later_packs_none(hopper):
    with FakeTensorMode():
        for length in (100, 4096, 70):
            query = on_gpu(length, 2, 64)
            gpu_attention.gpu_kernel_for(query, query, problem_on_gpu([length]))
            assert hopper == [FlashAttention, CudnnAttention]


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize(("is_backward", "inputs", "outputs"), [(False, 64, 32), (True, 32, 64)])
def test_the_fp8_kernel_accepts_the_layouts_of_both_passes(is_held, is_backward, inputs, outputs):
    with FakeTensorMode():
        weight = on_gpu(32, 64)
        held = fp8.Fp8Weight(weight)
        stored = (held.codes, held.scales) if is_held else (weight, None)
        assert fp8.product_with(on_gpu(37, inputs), *stored, is_backward, outputs).shape == (37, outputs)


@pytest.mark.skipif(torch.__version__ < (2, 16), reason="older versions cannot fake this call")
def test_a_bf16_product_goes_into_an_fp32_buffer_in_one_call(monkeypatch):
    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operations.append(operation)
            return operation(*args, **(kwargs or {}))

    operations = []
    monkeypatch.setattr(accumulation, "_compare_with_plain_form", lambda *_: None)
    with FakeTensorMode():
        operands = on_gpu(32, 64, dtype=torch.float32), on_gpu(37, 32).T, on_gpu(37, 64)
        with Operations():
            accumulation.add_product(*operands)
    assert [operation for operation in operations if operation.namespace == "aten"] == [torch.ops.aten.addmm.dtype_out]


def test_a_product_that_overwrites_the_buffer_stops_the_run(monkeypatch):
    monkeypatch.setattr(accumulation, "add_in_product", lambda total, left, right: total.copy_(left @ right))
    with pytest.raises(ConfigError, match=r"Set model\.plain_kernels=linear"):
        accumulation._compare_with_plain_form(torch.device("cpu"), torch.bfloat16)


@pytest.mark.slow
def test_a_compiler_that_changes_results_stops_the_run(monkeypatch):
    compiling.compare_compiler_with_eager(torch.device("cpu"), torch.float32)
    monkeypatch.setattr(compiling, "swiglu", lambda x: swiglu(x) * (2 if are_kernels_compiled() else 1))
    with pytest.raises(ConfigError, match=r"Set model\.compile=false"):
        compiling.compare_compiler_with_eager(torch.device("cpu"), torch.float32)


def test_a_kernel_that_its_library_refuses_names_its_key():
    with pytest.raises(ConfigError, match=r"cuDNN's attention fails: .* Set model\.plain_kernels=cudnn"):
        gpu_attention.compare_with_plain_form(CudnnAttention(), *small_call(True))  # a CPU has none
