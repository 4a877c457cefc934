"""The learning rate of each step."""

import math

from bridge.training.config import OptimizerConfig


def learning_rate(config: OptimizerConfig, step: int, total_steps: int) -> float:
    """`step` counts from 1. Warm-up reaches `lr` on its last step; decay would reach `min_lr` one step past the end."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    decay_steps = total_steps - config.warmup_steps
    if config.schedule == "wsd":
        decay_steps = min(decay_steps, math.ceil(config.decay_share * total_steps))
    remaining = min((total_steps - step + 1) / decay_steps, 1.0)
    height = {
        "constant": 1.0,
        "linear": remaining,
        "wsd": remaining,
        "cosine": (1 - math.cos(math.pi * remaining)) / 2,
    }[config.schedule]
    return config.lr if height == 1 else config.min_lr + (config.lr - config.min_lr) * height
