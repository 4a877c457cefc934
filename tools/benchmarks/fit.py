"""What `bridge check --gpu-memory` says of released models. It reads their shapes, and no weights."""

import argparse
import json
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.cluster import QWEN3_30B_A3B
from benchmarks.gpu import bagel
from benchmarks.gpu.qwen import QWEN2_7B, QWEN3_8B
from benchmarks.omni import decoder_of, shape_of
from bridge.training.check import check_settings
from bridge.training.fitting import GIB, Plan, Planner, spelt
from bridge.training.recipes import load_config
from bridge.training.runtime import hardware
from bridge.training.runtime.quiet import silence_libraries
from bridge.training.task import Task, create_task

_LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80, "vocab_size": 128_256}
_LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8}
DECODERS: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen3-8B": ("qwen3", QWEN3_8B),
    "Qwen2.5-7B": ("qwen2", QWEN2_7B),
    "Llama-3.3-70B": ("llama", _LLAMA_70B),
    "Qwen3-30B-A3B": ("qwen3_moe", QWEN3_30B_A3B),
    # These two are their classes' defaults.
    "gpt-oss-120b": ("gpt_oss", {}),
    "Qwen3-Next-80B": ("qwen3_next", {}),
}
_FLUX = {"in_channels": 64, "out_channels": 64, "num_layers": 19, "num_single_layers": 38, "attention_head_dim": 128}
_FLUX |= {"num_attention_heads": 24, "joint_attention_dim": 4096, "pooled_projection_dim": 768}
_WAN = {"num_attention_heads": 12, "attention_head_dim": 128, "text_dim": 4096, "ffn_dim": 8960, "num_layers": 30}
_WAN_14B = _WAN | {"num_attention_heads": 40, "ffn_dim": 13_824, "num_layers": 40}
DENOISERS: dict[str, tuple[str, dict[str, Any]]] = {
    "FLUX.1-dev": ("flux", _FLUX | {"axes_dims_rope": [16, 56, 56]}),
    "Wan2.1-1.3B": ("wan", _WAN),
    "Wan2.2-A14B, one expert": ("wan", _WAN_14B),
}
_NEMOTRON_LAYERS = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"

LORA = {"lora.rank": 16}
QLORA = LORA | {"model.quantize": "nf4"}
SHARD = {"parallel.shard": True}
AS_IT_IS = {"model.backend": "transformers"}


@dataclass(frozen=True)
class Case:
    model: str
    gpus: int
    gpu_memory: int
    row_tokens: int
    settings: dict[str, Any] = field(default_factory=dict)


CASES = [
    Case("Qwen3-8B", 1, 8, 2048, QLORA),
    Case("Qwen3-8B", 1, 24, 2048, LORA),
    Case("Qwen3-8B", 1, 80, 400_000, QLORA),
    Case("Qwen2.5-7B", 1, 79, 1024, {"optimizer.state": "bf16"}),  # what an "80 GB" H100 has free
    Case("Llama-3.3-70B", 1, 48, 2048, QLORA),
    Case("Qwen3-30B-A3B", 1, 24, 2048, QLORA | {"lora.targets": "all-linear,experts", "lora.expert_rank": 4}),
    Case("Qwen3-8B", 8, 80, 2048, SHARD),
    Case("Qwen3-8B", 8, 80, 2048, SHARD | AS_IT_IS),
    Case("Llama-3.3-70B", 8, 80, 2048, LORA | SHARD),
    Case("Llama-3.3-70B", 8, 80, 2048, LORA | SHARD | AS_IT_IS),
    Case("gpt-oss-120b", 8, 80, 2048, LORA | SHARD | {"lora.targets": "all-linear,experts"}),
    Case("Qwen3-Next-80B", 8, 80, 2048, LORA | SHARD),
    Case("FLUX.1-dev", 8, 80, 4608, SHARD),
    # The manual's other commands.
    Case("FLUX.1-dev", 1, 80, 8704, LORA),
    Case("Wan2.1-1.3B", 1, 80, 32_760, {"lora.rank": 32}),
    Case("Wan2.2-A14B, one expert", 1, 80, 32_760, {"lora.rank": 32}),
    Case("BAGEL-7B-MoT", 1, 80, 36_864, {"lora.rank": 32, "lora.expert": "generation"}),
    Case("Nemotron Omni 30B", 8, 80, 4096, SHARD | {"parallel.expert": 8, "model.freeze": "vision,audio"}),
]


def write_shape(model: str, folder: Path) -> str:
    """Writes a source with the model's shape, and a toy's tokenizer or autoencoder. Returns its tiny recipe."""
    if model in DECODERS:
        from transformers import AutoConfig

        from bridge.toys import byte_tokenizer

        model_type, settings = DECODERS[model]
        AutoConfig.for_model(model_type, **settings).save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        return "sft-tiny"
    if model in DENOISERS:
        recipe, settings = DENOISERS[model]
        shutil.copytree(str(load_config(f"{recipe}-tiny").model.source), folder)
        text_encoder = "text_encoder_2" if recipe == "flux" else "text_encoder"
        encoders = {"vae": {"latent_channels": 16} if recipe == "flux" else {}, text_encoder: {"d_model": 4096}}
        for part, changes in ({"transformer": settings} | encoders).items():
            path = folder / part / "config.json"
            path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return f"{recipe}-tiny"
    if model.startswith("BAGEL"):
        from bridge.models.bagel.tiny import write_configs

        shutil.copytree(str(load_config("bagel-tiny").model.source), folder)
        write_configs(folder, bagel.DECODER | {"num_hidden_layers": 28}, bagel.VIT | {"patch_size": 14})
        return "bagel-tiny"
    from bridge.models.nemotron_omni.tiny import describe_nemotron

    shape = shape_of(decoder_of(_NEMOTRON_LAYERS, divisor=1), vision=(1280, 32, 16), audio=(1024, 24, 8))
    for part in describe_nemotron(**shape):
        part.save_pretrained(folder)
    return "omni-tiny"


class _FullPacks(Planner):
    """For plenty of rows of one length, in place of the recipe's toy data."""

    def __init__(self, task: Task, case: Case) -> None:
        super().__init__(task, case.gpu_memory * GIB)
        self._row_tokens = case.row_tokens

    def _find_largest_pack(self, capacity: int, data_ranks: int) -> int:
        return max(capacity // self._row_tokens, 1) * self._row_tokens


def plan(case: Case, folder: Path) -> tuple[Plan, int]:
    """With the model's number of parameters."""
    recipe = write_shape(case.model, folder)
    left_to_the_gpu = {"model.recompute": "auto", "model.compile": "auto", "train.micro_batch_tokens": None}
    task = create_task(load_config(recipe, {"model.source": folder} | left_to_the_gpu | case.settings))
    check_settings(task, case.gpus)
    with hardware.planning_for_gpu():
        return _FullPacks(task, case).plan(case.gpus), task.parameter_count


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the model's name")
    options = parser.parse_args(arguments)
    silence_libraries()

    print(f"| Model | Parameters | Settings | Row | GPUs | GiB needed | Chosen |\n{'|---' * 7}|")
    for case in (case for case in CASES if options.only in case.model):
        with tempfile.TemporaryDirectory() as scratch:
            planned, parameters = plan(case, Path(scratch, "model"))
        cells = [case.model, f"{parameters / 1e9:.1f}B", spelt(case.settings), f"{case.row_tokens:,}"]
        cells += [f"{case.gpus} x {case.gpu_memory}", f"{planned.total / GIB:.1f}", spelt(planned.chosen)]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
