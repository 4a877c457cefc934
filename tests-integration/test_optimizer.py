import traceback
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from bridge.errors import CheckpointError
from bridge.models.language.task import LanguageTask
from bridge.training import data_parallel
from bridge.training.callbacks import Callback
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.checkpoint.reader import Checkpoint
from bridge.training.export import export
from bridge.training.overrides import override
from bridge.training.train import train
from harness.marks import slow
from harness.runs import assert_same_run, column, read_metrics, stored_tensors


def saved(config, step, ema=False):
    checkpoint = Checkpoint(RunFolder(config.output).checkpoint(step), ema)
    return {name: checkpoint.weight(name) for name in checkpoint.weights}


@pytest.mark.parametrize(("warmup", "decays"), [(False, [0.22] * 3), (True, [1 / 10, 2 / 11, 0.22])])
def test_the_moving_average_follows_its_definition_across_layouts(configure, run, toy_model, tmp_path, warmup, decays):
    config = configure({"ema": {"decay": 0.22, "warmup": warmup}, "checkpoint": {"every": 1, "keep": None}})
    run(override(config, {"train.steps": 1, "parallel.tensor": 2}), 2)
    run(override(config, {"train.steps": 2}), 2)
    run(config)
    expected = stored_tensors(toy_model())
    for step, decay in enumerate(decays, 1):
        expected = {name: decay * expected[name] + (1 - decay) * weight for name, weight in saved(config, step).items()}
    for ema, weights in ((True, expected), (False, saved(config, 3))):
        export(config.output, tmp_path / str(ema), ema=ema)
        torch.testing.assert_close(stored_tensors(tmp_path / str(ema)), weights, atol=1e-6, rtol=0)
    with pytest.raises(CheckpointError, match=r"ema\.decay cannot be turned"):
        run(override(config, {"train.steps": 4, "ema.decay": None}))


def test_a_parameter_learns_at_its_own_rate(configure, run, toy_model, monkeypatch):
    build = LanguageTask.build_model

    def with_slow_mlps(task, runtime):
        model, layout = build(task, runtime)
        for parameter, pieces in layout.items():
            parameter.lr_scale = 0.25 if ".mlp." in pieces[0].name else 1.0
        return model, layout

    monkeypatch.setattr(LanguageTask, "build_model", with_slow_mlps)
    run(config := configure({"train.steps": 1}))
    start = stored_tensors(toy_model())
    for name, weight in saved(config, 1).items():  # Adam's first update is the learning rate itself
        assert (weight - start[name]).abs().max() == pytest.approx(2.5e-4 if ".mlp." in name else 1e-3, rel=1e-2)


BF16_STATE = {"optimizer.state": "bf16", "train.micro_batch_tokens": 160}
BF16 = {"model.precision": "bf16"}


def flattened(tensors):
    """Without a router's bias, which is saved and never trained."""
    trained = [name for name in sorted(tensors) if not name.endswith("e_score_correction_bias")]
    return torch.cat([tensors[name].flatten() for name in trained])


@pytest.mark.parametrize(
    ("model", "ranks", "parallel"),
    [
        ("llama", 3, {"overlap": True}),
        ("llama", 3, {"shard": True}),
        ("qwen3", 4, {"tensor": 2, "pipeline": 2}),
        slow("qwen3_moe", 4, {"expert": 2, "context": 2}),
        slow("nemotron_h", 4, {"expert": 2, "tensor": 2, "shard": True}),
        slow("gpt2", 2, {"shard": True}),
    ],
)
def test_a_bf16_state_is_rounded_alike_under_every_layout(configure, run, model, ranks, parallel):
    single = configure(BF16_STATE, model)
    divided = configure(BF16_STATE | {"parallel": parallel}, model)
    assert_same_run(run(divided, ranks), run(single))
    expected = flattened(saved(single, 3))
    assert torch.equal(expected, expected.bfloat16().float())
    assert (flattened(saved(divided, 3)) != expected).float().mean() < 1e-3  # with other noise, half would differ


class RequireBf16State(Callback):
    def on_step_end(self, state):
        for held in state.optimizer.state_pieces():
            assert held.weight.dtype == held.exp_avg.dtype == held.exp_avg_sq.dtype == torch.bfloat16
            assert held.ema.dtype == torch.float32
        assert all(parameter.main_grad.dtype == torch.float32 for parameter in state.model[0].parameters())


@pytest.mark.parametrize(("ranks", "parallel"), [(1, {}), (2, {"shard": True})])
def test_a_bf16_state_resumes_exactly_and_exports(configure, run, tmp_path, ranks, parallel):
    settings = BF16_STATE | BF16 | {"ema.decay": 0.5, "parallel": parallel, "train.batch_size": 3}
    unbroken = configure(settings)
    resumed = configure(settings)
    run(override(resumed, {"train.steps": 2}), ranks, [RequireBf16State()])
    assert column(run(resumed, ranks)) == column(run(unbroken, ranks))
    for ema in (False, True):
        assert torch.equal(flattened(saved(resumed, 3, ema)), flattened(saved(unbroken, 3, ema)))
        export(resumed.output, tmp_path / str(ema), ema=ema)
        expected = {name: weight.bfloat16() for name, weight in saved(resumed, 3, ema).items()}
        torch.testing.assert_close(stored_tensors(tmp_path / str(ema)), expected, atol=0, rtol=0)


def test_the_state_may_change_its_precision_when_a_run_resumes(configure, run, capsys):
    settings = BF16 | {"train.steps": 4, "train.batch_size": 3}
    changing = configure(settings)
    run(override(changing, {"train.steps": 1}))
    run(override(changing, {"train.steps": 2, "optimizer.state": "bf16"}))
    assert "Note: optimizer.state was fp32 and is now bf16" in capsys.readouterr().out
    assert column(run(changing)) == pytest.approx(column(run(configure(settings))), rel=2e-3)


def test_gradients_left_by_a_callback_do_not_reach_the_next_step(configure, run):
    class Littering(Callback):
        def on_step_end(self, state):
            next(state.model[0].parameters()).main_grad.add_(1.0)

    assert_same_run(run(configure(), callbacks=[Littering()]), run(configure()))


def train_with_late_weights(config):
    """Each gather lands only when it is waited for, and leaves NaNs until then. Returns how many blocks waited."""
    gather = dist.all_gather_into_tensor
    blocks_that_waited = 0

    def late_gather(weights, own, group, async_op):
        gathered = torch.empty_like(weights)
        work = gather(gathered, own.clone(), group, async_op=True)
        for rank, part in enumerate(weights.chunk(group.size())):
            if rank != group.rank():
                part.fill_(torch.nan)

        def wait():
            nonlocal blocks_that_waited
            blocks_that_waited += not any(frame.name == "update" for frame in traceback.extract_stack())
            work.wait()
            weights.copy_(gathered)

        return SimpleNamespace(wait=wait)

    late = SimpleNamespace(all_gather_into_tensor=late_gather, all_reduce=dist.all_reduce)
    with patch.object(data_parallel, "dist", late), patch.object(data_parallel, "_BUCKET_SIZE", 2000):
        train(config)
    return blocks_that_waited


@pytest.mark.parametrize(
    ("recipe", "model", "ranks", "changes"),
    [
        ("sft", "qwen3_moe", 2, {"train.validate_every": 2, "data.validation_share": 0.1, "checkpoint.every": 1}),
        slow("sft", "nemotron_h", 4, {"parallel.expert": 2, "parallel.pipeline": 2, "model.recompute": True}),
        slow("grpo", "llama", 2, {}),
        slow("dpo", "llama", 2, {"lora.rank": 8}),
    ],
)
def test_weights_are_gathered_during_the_next_forward_pass(
    configure, run, workers, need_devices, recipe, model, ranks, changes
):
    need_devices(ranks)
    overlapped = configure(changes | {"parallel.overlap": True, "checkpoint.background": True}, model, f"{recipe}-tiny")
    plain = configure(changes | {"parallel.overlap": False}, model, f"{recipe}-tiny")
    assert min(workers.run(ranks, train_with_late_weights, overlapped)) >= 3
    assert_same_run(read_metrics(overlapped.output), run(plain, ranks))
    torch.testing.assert_close(saved(overlapped, 3), saved(plain, 3), atol=1e-4, rtol=0)
