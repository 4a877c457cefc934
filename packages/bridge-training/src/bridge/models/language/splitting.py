"""Which parallel layouts a decoder can take."""

from bridge.models.language.architecture import ATTENTION, MAMBA, MLP, MOE, Architecture
from bridge.training.config import ParallelConfig


def layout_problem(shape: Architecture | None, parallel: ParallelConfig) -> str | None:
    """Why a decoder cannot run with this parallelism, or None if it can. No `shape` means transformers' own layers."""
    if shape is None:
        is_split = parallel.ranks_per_replica * parallel.expert > 1
        return "a model that runs in transformers takes data parallelism only" if is_split else None
    if parallel.pipeline > len(shape.blocks):
        return f"the model has only {len(shape.blocks)} layers"
    if parallel.stage_layers and sum(parallel.stage_layers) != len(shape.blocks):
        return f"parallel.stage_layers should add up to the model's {len(shape.blocks)} layers"
    if parallel.expert > 1 and MOE not in shape.pattern:
        return "the model has no experts"

    by_tensor = ("tensor", parallel.tensor)
    by_both = ("tensor x context", parallel.tensor * parallel.context)
    by_expert = ("expert", parallel.expert)
    divisions = []  # a count, what it counts, and the ranks that it must divide over
    if ATTENTION in shape.pattern:
        divisions.append((shape.attention.key_heads, "key-value heads", by_tensor))
        divisions.append((shape.attention.heads, "heads", by_both))
    if MLP in shape.pattern:
        divisions.append((shape.mlp.width, "MLP channels", by_tensor))
    if MOE in shape.pattern and shape.moe:
        divisions.append((shape.moe.experts, "experts", by_expert))
        if shape.moe.shared:
            divisions.append((shape.moe.shared.width, "shared expert channels", by_tensor))
    if MAMBA in shape.pattern and shape.mamba:
        divisions.append((shape.mamba.groups, "Mamba groups", by_tensor))
        divisions.append((shape.mamba.heads, "Mamba heads", by_both))
    for count, what, (kind, ranks) in divisions:
        if count % ranks:
            return f"the model's {count} {what} do not divide by {kind} = {ranks}"
    return None
