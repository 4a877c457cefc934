"""Which parallel layouts a decoder can take."""

from bridge.models.language.architecture import ATTENTION, MAMBA, MLP, MOE, Architecture
from bridge.training.config import ParallelConfig


def layout_problem(shape: Architecture | None, parallel: ParallelConfig) -> str | None:
    if shape is None:
        is_split = parallel.ranks_per_replica * parallel.expert > 1
        return "a model that runs in transformers takes data parallelism only" if is_split else None
    if parallel.pipeline > len(shape.blocks):
        return f"the model has only {len(shape.blocks)} layers"
    if parallel.stage_layers and sum(parallel.stage_layers) != len(shape.blocks):
        return f"parallel.stage_layers should add up to the model's {len(shape.blocks)} layers"
    if parallel.expert > 1 and MOE not in shape.pattern:
        return "the model has no experts"

    by_tensor, by_both = ("tensor", parallel.tensor), ("tensor x context", parallel.tensor * parallel.context)
    divisions = []
    if ATTENTION in shape.pattern:
        divisions += [
            (shape.attention.key_heads, "key-value heads", by_tensor),
            (shape.attention.heads, "heads", by_both),
        ]
    if MLP in shape.pattern:
        divisions += [(shape.mlp.width, "MLP channels", by_tensor)]
    if MOE in shape.pattern and shape.moe:
        divisions += [(shape.moe.experts, "experts", ("expert", parallel.expert))]
        divisions += [(shape.moe.shared.width, "shared expert channels", by_tensor)] if shape.moe.shared else []
    if MAMBA in shape.pattern and shape.mamba:
        divisions += [(shape.mamba.groups, "Mamba groups", by_tensor), (shape.mamba.heads, "Mamba heads", by_both)]
    for count, what, (kind, ranks) in divisions:
        if count % ranks:
            return f"the model's {count} {what} do not divide by {kind} = {ranks}"
    return None
