"""The learning rate of each step."""

import math

from bridge.training.config import OptimizerConfig


def warmup_steps(config: OptimizerConfig, total_steps: int) -> int:
    return config.warmup_steps or math.ceil(config.warmup_share * total_steps)


def learning_rate(config: OptimizerConfig, step: int, total_steps: int) -> float:
    """`step` counts from 1. Warm-up reaches `lr` on its last step; decay would reach `min_lr` one step past the end."""
    if step <= (warmup := warmup_steps(config, total_steps)):
        return config.lr * (step - config.warmup_from_zero) / warmup
    decay_steps = total_steps - warmup
    if config.schedule == "wsd":
        decay_steps = min(decay_steps, math.ceil(config.decay_share * total_steps))
    remaining = min((total_steps - step + 1) / decay_steps, 1.0)
    done = (step - 1 - warmup) / decay_steps
    height = {
        "constant": 1.0,
        "linear": remaining,
        "wsd": remaining,
        "cosine": (1 - math.cos(math.pi * (1 - 2 * config.cycles * done if config.cycles else remaining))) / 2,
        "cosine_restarts": (1 + math.cos(math.pi * ((config.cycles or 1) * done % 1))) / 2,
    }[config.schedule]
    return config.lr if height == 1 else config.min_lr + (config.lr - config.min_lr) * height
