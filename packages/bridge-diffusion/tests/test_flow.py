import math

import pytest
import torch
from scipy import stats

from bridge.diffusion.data.examples import Caption, Clip, draw_example
from bridge.diffusion.flow import PRESETS, Flow, configured, shifted
from bridge.errors import ConfigError
from bridge.nn.seeding import generator_for
from bridge.training.recipes import load_config


def draws(flow, count=1000):
    return torch.stack([flow.draw(generator_for("test", n)) for n in range(count)])


def test_shift_and_weight():
    level = shifted(torch.tensor(0.5), 3.0)
    assert (level, PRESETS["finetune"].weight(level), PRESETS["flux"].weight(level)) == (0.75, 3.25, 1)


def logit_normal(mean, std):
    return lambda u: stats.norm.cdf(torch.as_tensor(u).logit(), mean, std)


def mode(u):
    v = torch.linspace(0, 1, 2001)
    return (
        (torch.as_tensor(u)[:, None] >= 1 - v - 1.29 * ((math.pi * v / 2).cos() ** 2 - 1 + v)).float().mean(1).numpy()
    )


@pytest.mark.parametrize(
    ("flow", "distribution"),
    [
        (Flow("uniform"), lambda u: u),
        (Flow("logit_normal", logit_mean=0.5, logit_std=2), logit_normal(0.5, 2)),
        (Flow("lognorm"), logit_normal(0, 1)),
        (Flow("mix"), logit_normal(0, 1)),
        (Flow("mode"), mode),
        (Flow(logit_std=0.2, mix_uniform_ratio=0.3), lambda u: 0.3 * u + 0.7 * logit_normal(0, 0.2)(u)),
        (PRESETS["finetune"], lambda level: level / (3 - 2 * level)),
    ],
)
def test_levels_follow_their_distribution(flow, distribution):
    assert stats.kstest(draws(flow).double(), distribution).pvalue > 0.01


def test_levels_are_clamped():
    levels = draws(Flow("uniform", sigma_min=0.25, sigma_max=0.5), 50)
    assert (levels.min(), levels.max(), levels.dtype) == (0.25, 0.5, torch.float32)


def test_an_example_lies_on_the_line_from_data_to_noise_and_drops_its_caption():
    clip, empty = Clip(torch.randn(4, 2, 8, 8), Caption(torch.ones(3, 2))), Caption(torch.zeros(1, 2))
    examples = [draw_example(clip, PRESETS["pretrain"], generator_for(n), 0.25, empty) for n in range(400)]
    for example in examples[:5]:
        torch.testing.assert_close(example.clip.latents - example.timestep / 1000 * example.target, clip.latents)
    assert torch.stack([example.target + clip.latents for example in examples]).std() == pytest.approx(1, abs=0.01)
    assert sum(example.clip.caption is empty for example in examples) == pytest.approx(100, abs=25)


def test_keys_win_over_the_preset():
    flow = configured(load_config("wan", ["flow.shift=7", "flow.logit_std=0.5"]).flow, "finetune")
    assert flow == Flow("logit_normal", logit_std=0.5, shift=7, mix_uniform_ratio=0.2, weighted=True)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["flow.sampler=gaussian"], "flow.sampler"),
        (["flow.preset=finetune", "flow.logit_std=2"], "needs flow.sampler=logit_normal"),
        (["flow.sigma_min=0.9", "flow.sigma_max=0.1"], "above flow.sigma_max"),
        (["data.loss_on=all"], "data.loss_on has no effect"),
        (["data.columns.prompt=x"], "data.columns.prompt has no effect"),
        (["dpo.beta=1"], "dpo.beta has no effect"),
        (["model.backend=te"], "leave model.backend unset"),
        (["model.architecture={num_layers: 1}"], "needs model.init=random"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(overrides, message):
    with pytest.raises(ConfigError, match=message):
        configured(load_config("wan", overrides).flow, "pretrain")
