"""The learning rate of each step."""

import math

from bridge.training.config import OptimizerConfig


def warmup_steps(config: OptimizerConfig, total_steps: int) -> int:
    """The length of the warm-up, whether the config gives it in steps or as a share of the run."""
    return config.warmup_steps or math.ceil(config.warmup_share * total_steps)


def learning_rate(config: OptimizerConfig, step: int, total_steps: int) -> float:
    """The learning rate of `step`, which counts from 1.

    The warm-up reaches `lr` on its last step. As in transformers, the decay ends one step after the run does, so the
    last step's rate is still above `min_lr`.
    """
    warmup = warmup_steps(config, total_steps)
    if step <= warmup:
        warmed_steps = step - 1 if config.warmup_from_zero else step
        return config.lr * warmed_steps / warmup
    decay_steps = total_steps - warmup
    if config.schedule == "wsd":
        decay_steps = min(decay_steps, math.ceil(config.decay_share * total_steps))
    remaining = min((total_steps - step + 1) / decay_steps, 1.0)
    done = (step - 1 - warmup) / decay_steps
    height = _height(config, done, remaining)
    return config.lr if height == 1 else config.min_lr + (config.lr - config.min_lr) * height


def _height(config: OptimizerConfig, done: float, remaining: float) -> float:
    """From 1 at `lr` to 0 at `min_lr`, given the shares of the decay that are done and that remain."""
    match config.schedule:
        case "constant":
            return 1.0
        case "linear" | "wsd":
            return remaining
        case "cosine":
            phase = 1 - 2 * config.cycles * done if config.cycles else remaining
            return (1 - math.cos(math.pi * phase)) / 2
        case "cosine_restarts":
            phase = (config.cycles or 1) * done % 1
            return (1 + math.cos(math.pi * phase)) / 2
