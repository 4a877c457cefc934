"""What a diffusion model costs in arithmetic and memory, from its shapes alone."""

import math
from collections.abc import Iterable

from bridge.diffusion.source import PipelineSource
from bridge.models.language.costs import RUNTIME_BYTES, optimizer_bytes
from bridge.models.language.peft_files import AdapterPlan
from bridge.training.config import ConfigContainer
from bridge.training.runtime import hardware


def training_flops(source: PipelineSource, lengths: Iterable[int], is_frozen: bool) -> float:
    """Of the products that the blocks need: no padding and no recomputation. A frozen weight needs no gradient."""
    costs = (source.family.forward_flops(length, source.text_length) for length in lengths)
    return sum((2 if is_frozen else 3) * products + 3 * attention for products, attention in costs)


def memory(
    source: PipelineSource, plan: AdapterPlan | None, config: ConfigContainer, ranks: int, pack_tokens: int
) -> dict[str, int]:
    """Bytes by use. `config` has been resolved for the hardware."""
    family, parallel = source.family, config.parallel
    width = hardware.dtype_of(hardware.precision(config)).itemsize
    trained = source.parameter_count
    if plan:
        matrices = {name.removesuffix(".weight"): shape for name, shape in family.shapes.items() if len(shape) == 2}
        trained = plan.rank * sum(sum(shape) for name, shape in matrices.items() if plan.adapts(name))
    tokens = math.ceil(pack_tokens / parallel.ranks_per_replica)
    block = family.kept_values(tokens) * (width if config.model.compile is True else 4)
    inputs = tokens * family.width * width * (5 if source.settings.keep_attention else 1)
    kept = inputs if config.model.recompute else block
    uses = {
        "weights": source.parameter_count * width / parallel.tensor,
        "gradients": 4 * trained / parallel.tensor,
        "optimizer": trained * optimizer_bytes(config) / ranks,
        "activations": family.blocks * kept + 2 * block,
        "runtime": RUNTIME_BYTES[hardware.device_type()],
    }
    return {use: round(size) for use, size in uses.items()}
