import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

from bridge.nn import loss
from bridge.nn.compiling import compiled_kernels
from bridge.nn.functional import rms_norm
from bridge.nn.pieces import Piece
from bridge.nn.segments import Segments
from bridge.nn.state_space import scan
from harness.compiling import really_compiled
from harness.gradients import with_gradients


@pytest.mark.parametrize("tokens", [0, 1, 37])
@pytest.mark.parametrize("per_token", [False, True])
def test_the_fused_loss_matches_cross_entropy(monkeypatch, tokens, per_token):
    monkeypatch.setitem(loss.LOGITS_PER_CHUNK, "cpu", 500)
    torch.manual_seed(0)
    inputs = hidden, weight = torch.randn(tokens, 16, requires_grad=True), torch.randn(52, 16, requires_grad=True)
    labels = torch.randint(50, (tokens,))
    actual = (loss.token_losses if per_token else loss.summed_loss)(hidden, weight, labels, loss.Vocabulary(50))
    expected = F.cross_entropy(hidden @ weight[:50].T, labels, reduction="none" if per_token else "sum")
    torch.testing.assert_close(with_gradients(actual, inputs), with_gradients(expected, inputs))


@pytest.mark.parametrize(("scale", "soft_cap"), [(1.0, None), (0.3, None), (2.0, 3.0)])
@pytest.mark.parametrize("per_token", [False, True])
def test_the_fused_loss_takes_a_bias_a_scale_and_a_soft_cap(monkeypatch, scale, soft_cap, per_token):
    monkeypatch.setitem(loss.LOGITS_PER_CHUNK, "cpu", 500)
    torch.manual_seed(0)
    inputs = hidden, weight, bias = [torch.randn(shape, requires_grad=True) for shape in [(37, 16), (50, 16), (50,)]]
    labels = torch.randint(50, (37,))
    fused = loss.token_losses if per_token else loss.summed_loss
    actual = fused(hidden, weight, labels, loss.Vocabulary(50), loss.Finish(bias, scale, soft_cap))
    logits = F.linear(hidden, weight, bias) * scale
    logits = logits if soft_cap is None else soft_cap * torch.tanh(logits / soft_cap)
    expected = F.cross_entropy(logits, labels, reduction="none" if per_token else "sum")
    torch.testing.assert_close(with_gradients(actual, inputs), with_gradients(expected, inputs))


def test_all_chunks_of_logits_share_one_buffer(monkeypatch):
    monkeypatch.setitem(loss.LOGITS_PER_CHUNK, "cpu", 500)
    seen, statistics = [], loss._statistics
    monkeypatch.setattr(loss, "_statistics", lambda logits, *rest: seen.append(logits) or statistics(logits, *rest))
    loss.token_losses(torch.randn(37, 16), torch.randn(50, 16), torch.zeros(37).long(), loss.Vocabulary(50))
    assert len(seen) == 4
    assert len({logits.data_ptr() for logits in seen}) == 1


@pytest.mark.parametrize("lengths", [[5], [64, 64], [63, 2, 200, 1, 30]])
def test_the_scan_matches_the_recurrence(lengths):
    torch.manual_seed(0)
    segments, tokens = Segments.of(lengths), sum(lengths)
    inputs = x, rate, b, c = [
        torch.randn(tokens, *shape, requires_grad=True) for shape in [(4, 3), (4,), (2, 5), (2, 5)]
    ]
    log_decay, outputs, state = -0.05 * rate.exp(), [], 0
    for t in range(tokens):
        kept = log_decay[t].exp()[:, None, None] * (segments.positions[t] > 0)
        state = kept * state + x[t, :, :, None] * b[t].repeat_interleave(2, 0)[:, None]
        outputs.append((state * c[t].repeat_interleave(2, 0)[:, None]).sum(-1))
    actual = with_gradients(scan(x, -0.05 * rate.exp(), b, c, segments.ids), inputs)
    torch.testing.assert_close(actual, with_gradients(torch.stack(outputs), inputs), atol=2e-4, rtol=1e-4)


def test_new_pack_lengths_do_not_recompile():
    weight = torch.randn(24, requires_grad=True)
    torch._dynamo.reset()
    counters.clear()
    # On a CPU, sums over more than 4,096 values get a second, more careful kernel.
    for tokens, graphs in [(24, 1), (7, 1), (300, 1), (4096, 1), (5000, 2), (9000, 2)]:
        x = torch.randn(tokens, 1, 24, requires_grad=True)
        with compiled_kernels(True), really_compiled():
            actual = with_gradients(rms_norm(x, weight, 1e-5), (x, weight))
        torch.testing.assert_close(
            actual, with_gradients(F.rms_norm(x, (24,), weight, 1e-5), (x, weight)), atol=1e-3, rtol=1e-4
        )
        assert 1 <= counters["stats"]["unique_graphs"] <= graphs


@pytest.mark.parametrize("seed", range(20))
def test_boxes_cover_any_range_of_a_piece_exactly(seed):
    generator = random.Random(seed)
    shape = tuple(generator.randint(1, 5) for _ in range(generator.randint(1, 3)))
    full = torch.arange(8 ** len(shape)).view([8] * len(shape))
    piece = Piece("w", full.shape, tuple(generator.randint(0, 3) for _ in shape), shape, start=3)
    flat = torch.cat([torch.full((3,), -1), full[piece.box].flatten()])
    for start in range(piece.stop + 1):
        stop = generator.randint(start, piece.stop + 2)
        boxes = list(piece.within(start, stop))
        assert all(torch.equal(box.view(flat), full[box.box]) for box in boxes)
        assert sorted(n for box in boxes for n in range(box.start, box.start + math.prod(box.shape))) == list(
            range(max(start, 3), min(stop, piece.stop))
        )
