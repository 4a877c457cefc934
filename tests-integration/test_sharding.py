"""`parallel.shard` changes what a rank holds, and not the run."""

import pytest
import torch

from bridge.models.language.tiny import write_model
from bridge.training.export import export
from bridge.training.overrides import override
from bridge.training.recipes import load_config
from harness.counting import RequireShardedBytes
from harness.marks import slow
from harness.model_types import write_toy
from harness.runs import assert_same_run, column, stored_tensors

SHARD = {"parallel.shard": True}
SMALL_PACKS = {"train.micro_batch_tokens": 150}
LORA = {"lora.rank": 2, "optimizer.lr": 1e-2}
NF4 = LORA | {"model.quantize": "nf4"}
EXPERTS = {"lora.targets": "all-linear,experts"}


@pytest.mark.parametrize(
    ("model", "ranks", "layout", "changes"),
    [
        ("llama-biases", 3, {}, SMALL_PACKS | {"optimizer.weight_decay": 0.1, "data.validation_share": 0.1}),
        slow("qwen3_moe", 2, {"context": 2}, {"model.recompute": True}),
        slow("mixtral", 4, {"expert": 2}, {"model.recompute": "keep_attention"}),
        ("gemma2", 2, {}, LORA | {"lora.dora": True, "lora.train_whole": "norm"}),
        ("qwen3_moe", 3, {}, NF4 | EXPERTS),
        slow("nemotron_h", 3, {}, {}),
        slow("mixtral", 2, {"expert": 2}, NF4 | EXPERTS),
        slow("qwen3_moe", 4, {"tensor": 2}, {}),
        slow("qwen3", 4, {"tensor": 2}, LORA | {"lora.dora": True}),
        slow("llama", 4, {"pipeline": 2}, SMALL_PACKS),
        slow("llama", 2, {"overlap": True}, SMALL_PACKS | {"model.init": "random"}),
        slow("gpt2", 3, {}, {"model.init": "random"}),
        slow("phi", 2, {}, {"model.compile": True, "model.recompute": True}),
        slow("mixtral", 2, {"expert": 2}, {"model.compile": True}),
        slow("phi", 2, {}, NF4 | {"model.compile": True}),
    ],
)
def test_a_sharded_run_equals_one_process(configure, run, model, ranks, layout, changes):
    sharded = run(configure(changes | {"parallel": layout | {"shard": True}}, model), ranks)
    single = run(configure(changes, model))
    assert_same_run(sharded, single)
    assert sharded[-1].get("val_loss") == pytest.approx(single[-1].get("val_loss"), abs=1e-4)


@pytest.mark.parametrize(
    ("recipe", "ranks", "changes"),
    [
        ("dpo", 2, {}),
        ("vlm", 3, {"model.freeze": []}),
        slow("flux", 3, {}),
        slow("dpo", 3, NF4 | {"lora.train_whole": "norm"}),
        slow("vlm", 2, {}),
        slow("wan", 4, {"parallel.tensor": 2}),
        slow("vlm", 2, NF4),
        slow("flux", 2, NF4 | {"model.init": "source"}),
        *(slow(recipe, ranks, {}) for recipe in ("sft", "pretrain", "omni", "wan", "bagel") for ranks in (2, 3)),
        slow("omni", 2, NF4),
        slow("diffusion", 2, {}),
        *(slow(recipe, 2, {}) for recipe in ("kto", "grpo", "distill")),
        slow("grpo", 3, {"model.backend": "transformers"}),
        slow("distill", 2, NF4),
        slow("bagel", 2, NF4 | {"model.init": "source"}),
    ],
)
def test_so_does_every_tiny_recipe(run, tmp_path, recipe, ranks, changes):
    short = {"train.steps": 3, "model.precision": "fp32", "model.dropout": False, "logging.tensorboard": False}
    config = load_config(f"{recipe}-tiny", short | {"output": tmp_path / "single", "train.preview": []} | changes)
    single = override(config, {"parallel.tensor": 1})
    assert_same_run(run(override(config, SHARD | {"output": tmp_path / "sharded"}), ranks), run(single))


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, NF4], ids=["full", "nf4"])
@pytest.mark.parametrize("kind", ["zamba2", "deepseek_v3", "qwen3_next", "falcon_mamba", "gemma4_text", "llama4_text"])
def test_so_do_models_with_unusual_blocks(configure, run, tmp_path, kind, changes):
    settings = changes | {"model.source": write_toy(tmp_path / "toy", kind), "train": {"steps": 2, "batch_size": 3}}
    assert_same_run(run(configure(settings | SHARD), 2), run(configure(settings)))


def test_ranks_whose_padded_rows_need_fewer_calls_keep_in_step(configure, run, tmp_path):
    bloom = write_model(tmp_path / "bloom", "bloom", intermediate_size=None, num_key_value_heads=None)
    changes = {"model.source": bloom, "train.batch_size": 5}
    assert_same_run(run(configure(changes | SHARD), 2), run(configure(changes)))


def test_sharded_4_bit_codes_stay_bytes(configure, run):
    run(configure(NF4 | SHARD | {"model.precision": "bf16", "train.steps": 1}), 2, [RequireShardedBytes()])


def test_bf16_shards_follow_an_unsharded_run(configure, run):
    changes = {"model.precision": "bf16", "train.steps": 2}
    sharded = run(configure(changes | SHARD, "qwen3_moe"), 2)
    whole = run(configure(changes, "qwen3_moe"), 2)
    assert_same_run(sharded, whole)


def test_checkpoints_and_the_moving_average_pass_between_sharded_and_whole_runs(configure, run, tmp_path):
    changes = {"ema.decay": 0.5, "train.steps": 4}
    unbroken = configure(changes)
    moved = configure(changes)
    run(override(moved, SHARD | {"train.steps": 1}), 3)
    run(override(moved, {"train.steps": 2}))
    assert_same_run(run(override(moved, SHARD), 2), run(unbroken))
    assert column(run(moved), "step") == [1, 2, 3, 4]

    export(moved.output, tmp_path / "moved")
    export(unbroken.output, tmp_path / "unbroken")
    torch.testing.assert_close(
        stored_tensors(tmp_path / "moved"), stored_tensors(tmp_path / "unbroken"), atol=1e-4, rtol=0
    )
