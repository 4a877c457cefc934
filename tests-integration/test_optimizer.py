import pytest
import torch

from bridge.errors import CheckpointError
from bridge.models.language.task import LanguageTask
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.checkpoint.reader import Checkpoint
from bridge.training.export import export
from bridge.training.overrides import override
from harness.runs import stored_tensors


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
