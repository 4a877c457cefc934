"""The five functions, in a plain torch loop."""

import importlib.util
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from bridge.inspect.moments import NEUTRAL, STATISTICS, Moments, accumulate
from bridge.training import tensor_inspect as api
from bridge.training.config import TensorInspectConfig
from harness.inspection import features, read_statistics

CALLS = [
    api.initialize_tensor_inspect_pre_model_initialization,
    lambda config: api.finalize_tensor_inspect_post_model_initialization(config, [], None, None),
    api.tensor_inspect_step_if_enabled,
    api.tensor_inspect_end_if_enabled,
]


@pytest.mark.parametrize(("first", "current", "step"), [(0, None, 1), (7, None, 8), (7, 0, 1)])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_plain_loop(tmp_path, first, current, step, reentrant):
    config = TensorInspectConfig(enabled=True, features=features(), log_dir=tmp_path, init_training_step=first)
    board, wandb = {}, {}
    sinks = (
        SimpleNamespace(add_scalar=lambda name, value, step: board.update({(name, step): value})),
        SimpleNamespace(log=lambda values, step: wandb.update({(name, step): v for name, v in values.items()})),
    )
    api.initialize_tensor_inspect_pre_model_initialization(config)
    try:
        model, x = nn.Sequential(nn.Linear(3, 2)), torch.tensor([[0.0, -8.0, 0.5], [1.0, 2.0, 4.0]])
        api.finalize_tensor_inspect_post_model_initialization(config, [model], *sinks, current)
        for row in x:
            checkpoint(model.eval(), row.clone().requires_grad_(), use_reentrant=reentrant).sum().backward()
        api.tensor_inspect_step_if_enabled(config)
        with pytest.raises(ValueError, match="already running"):
            api.initialize_tensor_inspect_pre_model_initialization(config)
    finally:
        api.tensor_inspect_end_if_enabled(config)
    api.tensor_inspect_end_if_enabled(config)

    assert board == wandb
    assert board["model.0_activation_dynamic_range", step] == 4
    assert board["model.0_activation_std", step] == pytest.approx(x.std().item())
    assert board["model.0_wgrad_l2_norm", step] == pytest.approx(model[0].weight.grad.norm().item())
    assert list(read_statistics(tmp_path)) == [step]
    assert not model[0]._forward_hooks


def test_disabled_does_nothing_and_a_missing_library_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert [call(config) for call in CALLS for config in (None, TensorInspectConfig())] == [None] * 8
    for call in CALLS[:-1]:
        with pytest.raises(ImportError) as error:
            call(TensorInspectConfig(enabled=True))
        assert str(error.value) == api.MISSING_NVINSPECT_MSG
    assert CALLS[-1](TensorInspectConfig(enabled=True)) is None


def statistics_of(*tensors):
    row = torch.tensor(NEUTRAL, dtype=torch.float64)
    for tensor in tensors:
        accumulate(row, tensor, STATISTICS)
    return {name: formula(Moments(*row.tolist())) for name, (_, formula) in STATISTICS.items()}


def test_a_small_spread_around_a_large_mean_is_kept():
    x = 1 + 1e-4 * torch.randn(5000, generator=torch.Generator().manual_seed(0))
    assert statistics_of(*x.split(999), x[:0])["std"] == pytest.approx(x.double().std().item(), rel=1e-5)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_values_too_extreme_to_square_in_fp32(scale):
    assert statistics_of(torch.tensor([3.0, 4.0]) * scale)["l2_norm"] / scale == pytest.approx(5)


def test_non_finite_values_are_counted_and_not_hidden():
    found = statistics_of(torch.tensor([1.0, 0.0]), torch.tensor([math.inf, math.nan]))
    assert (found["zeros%"], found["non_finite%"]) == (25, 50)
    assert all(math.isnan(found[name]) for name in ("max", "mean", "std", "cur_amax"))
