"""`model.add_tokens`: a base model grows by a template's tokens, learns them, and stops."""

import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig

from bridge.errors import CheckpointError, ConfigError
from bridge.models.language.tiny import CHATML, byte_tokenizer, write_model, write_rows
from bridge.training.export import export, generate
from bridge.training.overrides import override
from bridge.training.recipes import load_config
from bridge.training.task import create_task
from harness.marks import slow
from harness.models import MAPPED, WRAPPED
from harness.probes import logits_in_transformers
from harness.runs import assert_same_run, column, load_plainly, plain_loop

peft = pytest.importorskip("peft")

TOKENS = ["<|im_start|>", "<|im_end|>"]
KNOWN = 257
"""The bytes and the EOS token."""
SEQUENCES = [[KNOWN, *range(60), KNOWN + 1]]
CHATML_ADDED = {"model.add_tokens": TOKENS, "data.chat_template": "chatml"}


def base_model(folder, name="llama", rows=KNOWN, **changes):
    """It has no template, and none of ChatML's tokens."""
    tokenizer = byte_tokenizer(("</s>",), chat_template=None)
    assert len(tokenizer) == KNOWN
    settings = (MAPPED | WRAPPED)[name] | {"vocab_size": rows, "eos_token_id": KNOWN - 1, "pad_token_id": 0}
    write_model(folder, name.partition("-")[0], **settings | changes)
    tokenizer.save_pretrained(folder)
    return folder


def grown_by_transformers(source, folder):
    model = load_plainly(source)
    model.resize_token_embeddings(max(KNOWN + 2, model.config.vocab_size), mean_resizing=False)
    with torch.no_grad():
        for tensor in [*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()]:
            tensor[KNOWN : KNOWN + 2] = tensor[:KNOWN].mean(0)
    model.save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(source, chat_template=CHATML)
    tokenizer.add_special_tokens({"additional_special_tokens": TOKENS})
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("name", "rows", "parallel"),
    [
        ("llama", KNOWN, {}),
        ("phi", KNOWN, {}),
        slow("llama-biases", KNOWN + 1, {"tensor": 2}),
        slow("llama", 320, {"pipeline": 2}),
        slow("gpt2", 320, {}),
        slow("gemma3_text", KNOWN, {}),
    ],
)
def test_a_full_run_equals_a_plain_loop_on_a_resized_model(configure, run, tmp_path, name, rows, parallel):
    source = base_model(tmp_path / "base", name, rows)
    config = configure({"model.source": source, "parallel": parallel, **CHATML_ADDED})
    grown = grown_by_transformers(source, tmp_path / "grown")
    model = load_plainly(grown)
    assert_same_run(run(config, math.prod(parallel.values())), plain_loop(model, configure({"model.source": grown})))

    export(config.output, tmp_path / "export")
    assert AutoTokenizer.from_pretrained(tmp_path / "export").encode("".join(TOKENS)) == [KNOWN, KNOWN + 1]
    exported, expected = (logits_in_transformers(m, SEQUENCES) for m in (load_plainly(tmp_path / "export"), model))
    torch.testing.assert_close(exported, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "parallel"),
    [
        ("llama", {}),
        ("phi", {}),
        slow("llama-biases", {"tensor": 2}),
        slow("llama", {"pipeline": 2}),
        slow("nemotron_h", {}),
        slow("gpt2", {}),
    ],
)
def test_under_lora_it_is_one_model_in_bridge_merged_and_in_peft(configure, run, tmp_path, name, parallel):
    source = base_model(tmp_path / "base", name)
    lora = {"rank": 4, "targets": "c_attn" if name == "gpt2" else "q_proj,v_proj"}
    config = configure({"model.source": source, "lora": lora, "optimizer.lr": 1e-2, **CHATML_ADDED})
    run(override(config, {"parallel": parallel}), math.prod(parallel.values()))
    export(config.output, tmp_path / "merged")
    export(config.output, tmp_path / "adapter", adapter=True)

    merged = load_plainly(tmp_path / "merged")
    for table in (merged.get_input_embeddings(), merged.get_output_embeddings()):
        assert (table.weight[KNOWN] - table.weight[KNOWN + 1]).abs().max() > 1e-3
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", attn_implementation="eager")
    in_peft = logits_in_transformers(adapted.to(merged.device).eval(), SEQUENCES)
    torch.testing.assert_close(in_peft, logits_in_transformers(merged, SEQUENCES), atol=1e-4, rtol=0)
    standing_still = configure({"model.source": tmp_path / "merged", "train.steps": 4, "optimizer.lr": 0})
    in_bridge = column(run(override(config, {"train.steps": 4})))[-1]
    assert in_bridge == pytest.approx(column(plain_loop(merged, standing_still))[-1], abs=1e-4)
    assert KNOWN + 1 in GenerationConfig.from_pretrained(tmp_path / "adapter").eos_token_id


@pytest.mark.parametrize("lora", [slow({}), {"rank": 8}], ids=["full", "lora"])
def test_a_base_model_learns_a_template_and_stops(configure, run, tmp_path, lora):
    rows = write_rows(tmp_path / "a.jsonl", [{"prompt": "Two and two?", "completion": "Four."}])
    source = base_model(tmp_path / "base", num_hidden_layers=2)
    training = {"train": {"steps": 40, "batch_size": 1}, "optimizer.lr": 5e-3}
    config = configure({"model.source": source, "data.train": rows, "lora": lora, **training, **CHATML_ADDED})
    run(config)
    export(config.output, tmp_path / "export")
    assert generate(tmp_path / "export", ["Two and two?"]) == generate(config.output, ["Two and two?"]) == ["Four."]


@pytest.mark.slow
def test_a_run_resumes_and_an_adapter_continues_with_the_same_tokens_only(configure, run, tmp_path):
    changes = {"model.source": base_model(tmp_path / "base"), "data.chat_template": "chatml"}
    whole = run(configure(changes | CHATML_ADDED | {"lora.rank": 4}))
    config = configure(changes | CHATML_ADDED | {"lora.rank": 4, "train.steps": 2})
    run(config)
    export(config.output, tmp_path / "adapter", adapter=True)
    with pytest.raises(CheckpointError, match=r"model\.add_tokens has changed"):
        run(override(config, {"train.steps": 3, "model.add_tokens": TOKENS[::-1]}))
    continued = configure(changes | CHATML_ADDED | {"lora.adapter": tmp_path / "adapter", "train.steps": 1})
    export(config.output, tmp_path / "merged")
    merged = configure({"model.source": tmp_path / "merged", "train.steps": 1})
    assert column(run(continued)) == pytest.approx(column(run(merged)), abs=1e-4)
    with pytest.raises(ConfigError, match="that it was trained with"):
        run(override(continued, {"model.add_tokens": [*TOKENS, "<x>"]}))
    assert_same_run(run(override(config, {"train.steps": 3})), whole)


@pytest.mark.slow
def test_a_stored_copy_of_a_tied_embedding_is_not_exported(configure, run, tmp_path):
    source = base_model(tmp_path / "base")
    tensors = load_file(source / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, tmp_path / "both.safetensors", {"format": "pt"})
    shutil.move(tmp_path / "both.safetensors", source / "model.safetensors")
    config = configure({"model.source": source, "lora.rank": 4, **CHATML_ADDED})
    run(config)
    export(config.output, tmp_path / "merged")
    merged = load_plainly(tmp_path / "merged")
    assert merged.lm_head.weight is merged.model.embed_tokens.weight


@pytest.mark.slow
def test_dpo_under_lora_keeps_its_reference_still(configure, run, tmp_path):
    """With one batch repeated, the second loss is that of the first step's export against the untrained model."""
    rows = write_rows(tmp_path / "a.jsonl", [{"prompt": "a", "chosen": "yes", "rejected": "no"}])
    source = base_model(tmp_path / "base")
    changes = {"model.source": source, "data.train": rows, "lora.rank": 4, "train.batch_size": 1, "train.steps": 2}
    config = configure(changes | CHATML_ADDED | {"checkpoint.every": 1}, recipe="dpo-tiny")
    losses = column(run(config))
    export(config.output, tmp_path / "merged", step=1)
    assert losses[1] == pytest.approx(create_task(config).reference_loss(tmp_path / "merged", 2), abs=1e-4)


@pytest.mark.parametrize(
    ("recipe", "tokens", "message"),
    [("sft", "<a>,<a>", "listed twice"), ("sft", "<a>,", "is empty"), ("wan", "<a>", "for the text recipes")],
)
def test_tokens_that_cannot_be_added(recipe, tokens, message):
    with pytest.raises(ConfigError, match=message):
        load_config(recipe, [f"model.add_tokens={tokens}"])
