import json

import pytest
import torch
from transformers import AutoConfig
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from bridge.training.export import export
from bridge.training.overrides import override
from harness.marks import slow
from harness.models import MAPPED, WRAPPED
from harness.probes import logits_in_bridge, logits_in_transformers
from harness.runs import assert_same_run, chatml_batches, column, load_plainly, plain_loop, stored_tensors

SEQUENCES = [list(range(150)), [257, 9, 9], list(range(250, 180, -1))]
ROPE_VARIANTS = ("llama-linear", "llama-llama3", "llama-yarn")
DECAY = {"train.steps": 5, "optimizer.weight_decay": 0.1, "train.micro_batch_tokens": 300}


@pytest.mark.parametrize("model", MAPPED)
def test_logits_match(configure, model):
    config = configure(model=model)
    expected = logits_in_transformers(load_plainly(config.model.source), SEQUENCES)
    torch.testing.assert_close(logits_in_bridge(config, SEQUENCES), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", [slow(name) if name in ROPE_VARIANTS else name for name in MAPPED | WRAPPED])
def test_five_steps_match_a_plain_loop_and_the_export_is_the_trained_model(configure, run, toy_model, tmp_path, model):
    without_balancing = {"router_aux_loss_coef": 0.0} if model in ("mixtral", "qwen3_moe") else {}
    config = configure(DECAY | {"model.source": toy_model(model, **without_balancing)})
    assert_same_run(run(config), plain_loop(load_plainly(config.model.source), config))

    export(config.output, tmp_path / "export")
    exported, longer = load_plainly(tmp_path / "export"), override(config, {"train.steps": 6})
    if model in MAPPED:
        expected = logits_in_bridge(longer, SEQUENCES)
        torch.testing.assert_close(logits_in_transformers(exported, SEQUENCES), expected, atol=1e-4, rtol=0)
    *_, rows = chatml_batches(longer)
    sixth = run(longer)[-1]
    total = sum(exported(**row, use_cache=False).loss * (row["labels"] >= 0).sum() for row in rows)
    assert sixth["loss"] == pytest.approx(total.item() / sixth["label_tokens"], abs=1e-4)


@pytest.mark.parametrize("backend", [None, "transformers"])
def test_load_balancing_is_transformers_loss_for_each_row_and_layer(configure, run, backend):
    config = configure({"train.steps": 1, "model.backend": backend}, model="mixtral")
    (step,), (rows,), model = run(config), chatml_batches(config), load_plainly(config.model.source)
    loss = balance = 0
    for row in rows:
        share = (row["labels"] >= 0).sum() / step["label_tokens"]
        layers = model(row["input_ids"], output_router_logits=True).router_logits
        balance += share * sum(load_balancing_loss_func((logits,), 4, 2) for logits in layers) / len(layers)
        loss += share * model(**row).loss
    (loss + model.config.router_aux_loss_coef * balance).backward()
    assert step["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert step["load_balancing_loss"] == pytest.approx(balance.item(), abs=1e-4)
    assert step["grad_norm"] == pytest.approx(
        torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item(), rel=1e-5
    )


@pytest.mark.parametrize(
    "model", ["llama", "llama-biases", "mistral", "qwen2", "qwen3", "qwen3_moe", "mixtral", "nemotron_h"]
)
@pytest.mark.parametrize("tensor", [1, 2])
def test_import_then_export_is_the_identity(configure, run, toy_model, tmp_path, model, tensor):
    source = toy_model(model, vocab_size=1001, num_key_value_heads=2)
    config = configure({"model.source": source, "train.steps": 1, "optimizer.lr": 0, "parallel.tensor": tensor})
    run(config, ranks=tensor)
    export(config.output, tmp_path / "export")
    torch.testing.assert_close(stored_tensors(tmp_path / "export"), stored_tensors(source), atol=0, rtol=0)
    original, exported = (AutoConfig.from_pretrained(folder).to_dict() for folder in (source, tmp_path / "export"))
    assert exported | {"_name_or_path": ""} == original | {"_name_or_path": ""}


def test_a_large_export_is_sharded_and_imports_again(configure, run, tmp_path, monkeypatch):
    monkeypatch.setattr("bridge.nn.weights.SHARD_BYTES", 100_000)
    config = configure()
    longer = run(override(config, {"train.steps": 4, "checkpoint.every": 3}))
    export(config.output, tmp_path / "export", step=3)
    assert (
        len(set(json.loads((tmp_path / "export/model.safetensors.index.json").read_text())["weight_map"].values())) > 3
    )
    again = configure({"model.source": tmp_path / "export"})
    assert_same_run(run(again), plain_loop(load_plainly(tmp_path / "export"), again))
    assert column(run(again))[0] < column(longer)[0]


@pytest.mark.parametrize("model", ["llama", "qwen3_moe", "nemotron_h", "gpt2"])
def test_bf16_follows_fp32_and_exports_in_bf16(configure, run, tmp_path, model):
    config = configure({"model.precision": "bf16"}, model)
    assert column(run(config)) == pytest.approx(column(run(configure(model=model))), rel=2e-2)
    export(config.output, tmp_path / "export")
    assert max(stored_tensors(tmp_path / "export").values(), key=torch.numel).dtype == torch.bfloat16
