import random
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bridge.nn.attention import attend, reference_attention
from bridge.nn.attention_problem import AttentionProblem
from bridge.nn.compiling import compiled_kernels
from bridge.nn.cpu_attention import CpuAttention
from bridge.nn.scoring import Scoring
from bridge.nn.segments import Segments
from bridge.nn.tiled_attention import TiledAttention
from harness.compiling import need_cpu_attention, really_cpu_attention
from harness.gradients import with_gradients


@pytest.fixture(params=[False, True], ids=["eager", "compiled"])
def each_kernel(request):
    torch.manual_seed(0)
    with compiled_kernels(request.param), really_cpu_attention() if request.param else nullcontext():
        yield


@pytest.fixture
def set_threads():
    previous = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous)


def results(kernel, inputs, segments, **options):
    return with_gradients(kernel(*inputs, segments, **options), inputs)


def random_inputs(segments, heads, key_heads, size, key_segments=None, **_):
    tokens, keys = len(segments.ids), len((key_segments or segments).ids)
    return [torch.randn(*shape, size, requires_grad=True) for shape in [(tokens, heads), *[(keys, key_heads)] * 2]]


def assert_matches_the_reference(inputs, segments, **options):
    actual, expected = (results(kernel, inputs, segments, **options) for kernel in (attend, reference_attention))
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        *({"window": w} for w in (1, 2, 30, 64, 65, 500)),
        {"causal": False},
        {"key_segments": Segments.of([9, 64, 200, 301, 8])},
        {"window": 70, "key_segments": Segments.of([9, 64, 200, 301, 8])},
        {"causal": False, "key_segments": Segments.of([3, 9, 1, 70, 5])},
    ],
    ids=lambda options: str(options)[:36],
)
@pytest.mark.parametrize("key_heads", [1, 2, 6])
def test_attention_matches_the_reference(each_kernel, options, key_heads):
    segments = Segments.of([1, 64, 65, 300, 7])
    assert_matches_the_reference(random_inputs(segments, 6, key_heads, 8, **options), segments, **options)


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("soft_cap", [None, 1.5])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_scale_soft_cap_sinks_and_narrow_values(each_kernel, window, soft_cap, has_sinks):
    segments = Segments.of([1, 130, 7])
    query, key, value = random_inputs(segments, 6, 2, 8)
    sinks = torch.randn(6, requires_grad=True) if has_sinks else None
    options = {"window": window, "scoring": Scoring(0.7, soft_cap, sinks)}
    inputs = [query, key, value, sinks] if has_sinks else [query, key, value]
    actual, expected = (
        with_gradients(kernel(query, key, value[..., :5], segments, **options), inputs)
        for kernel in (attend, reference_attention)
    )
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("seed", range(30))
def test_any_shape_and_strides_on_any_number_of_threads(each_kernel, set_threads, seed):
    draw = random.Random(seed)
    set_threads(draw.randint(1, 5))
    count, key_heads = draw.randint(1, 4), draw.randint(1, 3)
    segments, keys = (Segments.of([draw.randint(1, 220) for _ in range(count)]) for _ in range(2))
    windowed, cross = {"window": draw.randint(8, 200)}, {"causal": False, "key_segments": keys}
    options = draw.choice([{}, windowed, {"causal": False}, cross])
    size = draw.choice([1, 7, 16, 33, 72, 128])
    wider = random_inputs(segments, key_heads * draw.randint(1, 5), key_heads, size + 1, **options)
    assert_matches_the_reference([x[..., 1:] for x in wider], segments, **options)


def test_scores_far_apart_do_not_overflow(each_kernel):
    segments = Segments.of([250])
    value = torch.randn(250, 1, 1)
    rising = 500 * torch.arange(250.0).view(-1, 1, 1)
    torch.testing.assert_close(attend(torch.ones_like(value), rising, value, segments), value)
    torch.testing.assert_close(attend(-torch.ones_like(value), rising, value, segments), value[:1].expand_as(value))


@pytest.mark.parametrize("poisoned", range(3))
def test_a_nan_shows_in_its_segment_and_no_other(each_kernel, poisoned):
    segments = Segments.of([40, 150, 9])
    inputs = random_inputs(segments, 2, 1, 8)
    inputs[poisoned].data[45, 0, 3] = torch.nan
    output, grad_query, *_ = results(attend, inputs, segments)
    for result in (output, grad_query):
        assert segments.ids[result.isnan().flatten(1).any(1)].unique().tolist() == [1]


def test_threads_give_the_same_bits_every_time(set_threads):
    set_threads(4)
    segments = Segments.of([700, 30])
    inputs = random_inputs(segments, 4, 1, 16)
    with compiled_kernels(True), really_cpu_attention():
        first, *others = (results(attend, inputs, segments) for _ in range(5))
    torch.testing.assert_close(others, [first] * 4, atol=0, rtol=0)


@pytest.mark.parametrize("shapes", [(9, 10, 10), (10, 11, 11), (10, 10, 9)])
def test_tensors_that_do_not_fit_their_segments_are_refused(shapes):
    segments = Segments.of([4, 6])
    with pytest.raises(ValueError, match="do not fit their segments"):
        attend(*(torch.zeros(tokens, 2, 8) for tokens in shapes), segments)


@pytest.mark.parametrize("kernel", [TiledAttention(), CpuAttention()], ids=["tiled", "c++"])
def test_no_tensor_is_quadratic(kernel, set_threads):
    if isinstance(kernel, CpuAttention):
        need_cpu_attention()
    set_threads(1)

    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args, kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    x = torch.randn(2048, 1, 8)
    boundaries = Segments.of([2048]).boundaries
    problem = AttentionProblem((2048,), (2048,), boundaries, boundaries, True, None, 1.0, None)
    with Largest() as largest:
        kernel.backward(x, x, x, x, kernel.forward(x, x, x, problem), problem)
    assert 2048 * 8 <= largest.size <= 2048 * 64


def test_a_model_may_ask_for_an_unused_mask_with_a_window_of_zero():
    from transformers.masking_utils import sliding_window_causal_mask_function

    from bridge.models.language.as_is import attention, rows

    segments = Segments.of([3, 4])
    window = sliding_window_causal_mask_function(0)
    with rows.passing(rows.RowBatch(segments.lengths, segments)):
        mask = attention._mask(batch_size=1, mask_function=window, allow_is_causal_skip=True, local_size=0)
    assert attention._rule_of(mask).packed is segments
