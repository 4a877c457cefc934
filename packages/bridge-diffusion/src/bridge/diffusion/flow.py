"""Flow matching. A level of 0 is data and 1 is noise; models learn the velocity from the first to the second.

Levels stay in fp32: bf16 cannot tell timestep 999 from 1000.
"""

import math
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from bridge.diffusion.config import FlowConfig, Sampler
from bridge.errors import ConfigError
from bridge.nn.seeding import chance

TIMESTEPS = 1000
"""What Wan and FLUX multiply a level by before they embed it."""
_LOWEST_DRAW = 1e-5
_MODE_SCALE = 1.29
_MOST_DRAWS = 10_000


def shifted(level: Tensor, shift: float) -> Tensor:
    """Applies the timestep shift. A shift above 1 moves levels towards noise, and leaves 0 and 1 where they are."""
    return shift * level / (1 + (shift - 1) * level)


def noised(clean: Tensor, noise: Tensor, level: Tensor) -> Tensor:
    """Interpolates from `clean` at level 0 to `noise` at level 1, in fp32. `level` broadcasts against the two."""
    return torch.lerp(clean.float(), noise.float(), level.float())


def velocity(clean: Tensor, noise: Tensor) -> Tensor:
    """The training target, `noise - clean`, in fp32."""
    return noise.float() - clean.float()


def sinusoids(values: Tensor, size: int = 256) -> Tensor:
    """Embeds [n] timesteps as fp32 [n, size]: cosines, then sines, at frequencies falling from 1 towards 1/10000."""
    half = size // 2
    exponents = torch.arange(half, dtype=torch.float32, device=values.device) * -math.log(10_000) / half
    angles = values.float()[:, None] * exponents.exp()
    return torch.cat([angles.cos(), angles.sin()], dim=1)


@dataclass(frozen=True)
class Flow:
    """How a sample's noise level is drawn, and how much its loss counts."""

    sampler: Sampler = "logit_normal"
    logit_mean: float = 0.0
    logit_std: float = 1.0
    shift: float = 1.0
    mix_uniform_ratio: float = 0.0
    sigma_min: float = 0.0
    sigma_max: float = 1.0
    weighted: bool = False
    timesteps: tuple[float, float] = (-math.inf, math.inf)
    """For training one expert: a level is drawn again until its timestep is in this half-open range."""

    def draw(self, generator: torch.Generator) -> Tensor:
        """Draws one sample's noise level, as an fp32 scalar."""
        lowest, beyond = self.timesteps
        for _ in range(_MOST_DRAWS):
            level = self._draw_any(generator)
            if lowest <= float(level * TIMESTEPS) < beyond:
                return level
        raise ConfigError("The flow settings draw almost no noise level that model.expert takes. Change one of them.")

    def _draw_any(self, generator: torch.Generator) -> Tensor:
        is_uniform = chance(self.mix_uniform_ratio, generator)
        uniform = torch.rand((), generator=generator)
        normal = torch.randn((), generator=generator)
        sampler = "uniform" if is_uniform else self.sampler
        match sampler:
            case "uniform":
                drawn = uniform
            case "logit_normal":
                drawn = (self.logit_mean + self.logit_std * normal).sigmoid()
            case "lognorm" | "mix":
                drawn = normal.sigmoid()
            case "mode":
                drawn = 1 - uniform - _MODE_SCALE * ((math.pi / 2 * uniform).cos().square() - 1 + uniform)
            case unknown:
                raise ValueError(f"{unknown!r} is not a sampler of noise levels")
        level = shifted(drawn.clamp(min=_LOWEST_DRAW), self.shift)
        return level.clamp(self.sigma_min, self.sigma_max)

    def weight(self, level: Tensor) -> Tensor:
        """What the loss of a sample at this noise level is multiplied by."""
        return 1 + self.shift * level if self.weighted else torch.ones_like(level)


PRESETS = {
    "pretrain": Flow("logit_normal", logit_std=1.5, shift=2.5, mix_uniform_ratio=0.2, weighted=True),
    "finetune": Flow("uniform", shift=3.0, weighted=True),
    "flux": Flow("logit_normal", mix_uniform_ratio=0.1),
}


def configured(settings: FlowConfig, default_preset: str) -> Flow:
    """The `Flow` of a config's `flow` section: its preset, with the fields that the section sets replaced."""
    field_names = {field.name for field in fields(Flow)}
    chosen = settings.model_dump(include=field_names, exclude_none=True)
    flow = replace(PRESETS[settings.preset or default_preset], **chosen)
    unused = chosen.keys() & {"logit_mean", "logit_std"}
    if unused and flow.sampler != "logit_normal":
        raise ConfigError(f"flow.{min(unused)} needs flow.sampler=logit_normal, and the sampler is {flow.sampler}.")
    return flow
