"""A model of what each device sends and holds under a layout. Nothing is run: it needs only shapes.

It covers full fine-tuning of dense and MoE models without recomputation, with ring collectives and
evenly loaded experts. The tests compare it with bytes counted on CPU ranks.
"""

import argparse
import math
import tempfile

from benchmarks.gpu.qwen import QWEN3_8B
from bridge.assembly.memory import estimate_memory, held_by_stage
from bridge.models.language.architecture import ATTENTION, MLP, MOE
from bridge.models.language.mapped import MappedSpec
from bridge.models.language.source import ModelSource
from bridge.models.language.spec import DecoderSpec
from bridge.training.config import ConfigContainer, ModelConfig, ParallelConfig
from bridge.training.layouts import describe

QWEN3_30B_A3B = QWEN3_8B | {"hidden_size": 2048, "num_hidden_layers": 48, "num_key_value_heads": 4}
QWEN3_30B_A3B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
LAYOUTS = {
    ("Qwen3-8B", "qwen3"): (QWEN3_8B, [{}, {"tensor": 2}, {"tensor": 8}, {"pipeline": 4}, {"context": 4}]),
    ("Qwen3-30B-A3B", "qwen3_moe"): (QWEN3_30B_A3B, [{"expert": 8}, {"expert": 8, "tensor": 2, "pipeline": 2}]),
}
KINDS = ("data", "tensor", "pipeline", "context", "expert")


def _remote(ranks: float) -> float:
    """The part of a tensor that a gather, a scatter or an exchange sends."""
    return (ranks - 1) / ranks


def traffic(
    spec: DecoderSpec, parallel: ParallelConfig, ranks: int, tokens: int, width: int, stage: int
) -> dict[str, float]:
    """Bytes that one rank of a stage sends in a step of `tokens` over all ranks, at `width` bytes a value."""
    shape = spec.architecture
    attention = shape.attention
    pattern = shape.stages(parallel.pipeline, parallel.stage_layers)[stage]
    ends = (stage == 0) + (stage == parallel.pipeline - 1)  # how many of the embedding and the head it holds
    stage_ranks = ranks // parallel.pipeline
    own_tokens = tokens / stage_ranks
    hidden = own_tokens * shape.hidden_size * width
    held = held_by_stage(spec, spec.trained_sizes, parallel, stage)
    dense = held.dense / parallel.tensor
    experts = held.experts / parallel.expert

    # Gradients are scattered in fp32 and weights gathered in their own type.
    shared = dense * _remote(stage_ranks / parallel.tensor) + experts * _remote(stage_ranks / parallel.expert)
    # A layer gathers and scatters in both passes, and gathers its input again for the weight's gradient.
    layers = pattern.count(ATTENTION) + pattern.count(MLP)
    if shape.moe and shape.moe.shared:
        layers += pattern.count(MOE)
    # A tied embedding has a copy on the last stage, and the two gradients are added.
    tied = 4 * spec.head_size / parallel.tensor if shape.tied_embeddings and ends == 1 else 0
    heads = 2 * attention.heads + 2 * math.lcm(attention.key_heads, parallel.tensor * parallel.context)
    exchanged = 2 * pattern.count(ATTENTION) * own_tokens * heads * attention.head_size * width
    routed = 4 * pattern.count(MOE) * hidden * (shape.moe.active if shape.moe else 0)
    return {
        "data": (4 + width) * shared,
        "tensor": (5 * layers + 2 * ends) * hidden * (parallel.tensor - 1),
        "pipeline": (2 - ends) * hidden + tied,
        "context": exchanged * _remote(parallel.context),
        "expert": routed * _remote(parallel.expert),
    }


def main(arguments: list[str] | None = None) -> None:
    from transformers import AutoConfig

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=1 << 21, help="in a step, over all ranks")
    parser.add_argument("--pack", type=int, default=4096)
    options = parser.parse_args(arguments)

    print(f"| Model | Layout | {' | '.join(kind.title() for kind in KINDS)} | Memory |\n{'|---' * (len(KINDS) + 3)}|")
    for (name, model_type), (settings, layouts) in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as folder:
            AutoConfig.for_model(model_type, **settings).save_pretrained(folder)
            model = ModelConfig(source=folder, precision="bf16", compile=True)
            spec = MappedSpec(ModelSource(model), None)
            _ = spec.shapes, spec.architecture  # while the folder exists
        for parallel in (ParallelConfig(**layout) for layout in layouts):
            by_stage = [
                traffic(spec, parallel, options.ranks, options.tokens, width=2, stage=stage)
                for stage in range(parallel.pipeline)
            ]
            busiest = max(by_stage, key=lambda sent: sum(sent.values()))
            config = ConfigContainer(model=model, parallel=parallel)
            memory = sum(estimate_memory(spec, config, options.ranks, options.pack, device="cuda").values())
            sizes = (f"{size / 2**30:.1f}" if size else "" for size in (*busiest.values(), memory))
            layout = describe(parallel).replace("parallel.", "").replace("=", " ") or "data alone"
            print(f"| {name} | {layout} | {' | '.join(sizes)} |")


if __name__ == "__main__":
    main()
