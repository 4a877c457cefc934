"""Oumi YAML files under `bridge train`, `check` and `recipes`."""

import dataclasses
import json
import math
import os
import re
from pathlib import Path

import peft
import pytest
import torch
import transformers

from bridge.builders import build_dataset_mixture, build_model, build_peft_model, configs
from bridge.builders.registry import RegistryType, register, register_dataset
from bridge.errors import ConfigError, UserError
from bridge.training.check import check
from bridge.training.recipes import load_config
from bridge.training.schedule import learning_rate
from bridge.training.train import train
from harness.builders import build_all, chat, read_lines
from harness.docs import ROOT, run_bridge, run_page
from harness.runs import column, load_plainly, read_metrics, stored_tensors

SECTIONS = {
    "model": configs.ModelParams,
    "data.train": configs.DatasetSplitParams,
    "data.train.datasets.0": configs.DatasetParams,
    "training": configs.TrainingParams,
    "peft": configs.PeftParams,
    "fsdp": configs.FSDPParams,
}
DPO_WITH_LORA = {"training": {"use_peft": True, "trainer_type": "TRL_DPO"}}
OTHER_VALUES = {
    "datasets": [{"dataset_name": "other"}],
    "dataset_path": ".",
    "mixture_proportion": 1,
    "torch_dtype_str": "bf16",
    "chat_template": "zephyr",
    "collator_name": "text_with_padding",
    "optimizer": "paged_adamw",
    "lr_scheduler_type": "cosine",
    "eval_strategy": "epoch",
    "logging_strategy": "epoch",
    "grpo": {"temperature": 0.5},
    "gkd": {"temperature": 0.5},
    "gold": {"temperature": 0.5},
    "profiler": {"enable_cpu_profiling": True},
    "telemetry": {"track_gpu_temperature": True},
    "lora_bias": "all",
    "q_lora_bits": 8,
    "adam_beta1": 0.5,
    "adam_beta2": 0.5,
    "trainer_type": "TRL_DPO",
    "trainer_kwargs": {"save_total_limit": 1},
}


def other_value(field, current):
    kind = str(field.type)
    if field.name in OTHER_VALUES:
        return OTHER_VALUES[field.name]
    if isinstance(current, configs.base.Choice):
        return next(member for member in type(current) if member != current)
    guesses = {"dict": {"a": 1}, "list": ["a"], "bool": not current, "int": 7, "float": 0.25}
    return next((value for word, value in guesses.items() if re.search(rf"\b{word}\b", kind)), "other")


@pytest.mark.parametrize("section", SECTIONS)
def test_no_field_is_silently_ignored(oumi_file, section):
    path = oumi_file({"training.use_peft": section == "peft"})
    plain, params = load_config(path), configs.TrainingConfig.from_yaml(path)
    for step in section.split("."):
        params = params[int(step)] if step.isdecimal() else getattr(params, step)
    ignored = []
    for field in dataclasses.fields(params):
        try:
            if load_config(path, {f"{section}.{field.name}": other_value(field, getattr(params, field.name))}) == plain:
                ignored.append(field.name)
        except UserError as refusal:
            assert field.name in str(refusal)  # noqa: PT017
    # A run always resumes, and max_steps wins over epochs.
    assert set(ignored) <= {"try_resume_from_last_checkpoint", "num_train_epochs"}


def test_the_manual_has_every_field_once():
    table = (ROOT / "docs/oumi-reference.md").read_text().partition("## Fields")[2].partition("\n## ")[0]
    rows = [line.split("|")[1:4] for line in table.splitlines() if line.startswith("| `")]
    assert {verdict.strip() for *_, verdict in rows} == {"honoured", "translated", "refused"}
    for section, kind in SECTIONS.items():
        heading = {"data.train": "data.SPLIT", "data.train.datasets.0": "datasets"}.get(section, section)
        listed = " ".join(names for where, names, _ in rows if where.strip() == f"`{heading}`")
        assert [field.name for field in dataclasses.fields(kind) if f"`{field.name}`" not in listed] == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"training.use_peft": True, "peft": {"q_lora": True, "q_lora_bits": 8}}, "Set it to 4"),
        ({"training.use_peft": True, "peft": {"q_lora": True, "lora_init_weights": "PISSA"}}, "q_lora: false"),
        ({"training.use_peft": True, "peft.lora_modules_to_save": ["nothing"]}, "has no nothing"),
        ({"deepspeed": {"enable_deepspeed": True, "zero_stage": "ZERO_4"}}, "Choose from: ZERO_0"),
        ({"model.model_kwargs.quantization_config": {"load_in_4bit": True}}, "Use peft.q_lora"),
        ({"training.optimizer": "sgd"}, "adamw_torch"),
        ({"training.optimizer": "adam", "training.weight_decay": 0.1}, "decoupled"),
        ({"training.lr_scheduler_type": "polynomial"}, "cosine_with_restarts"),
        ({"training.lr_scheduler_type": "cosine_with_min_lr"}, "min_lr or min_lr_rate"),
        ({"training.trainer_kwargs.neftune_noise_alpha": 5}, "no such argument"),
        ({"training.trainer_kwargs.loss_type": "dft"}, "Use nll"),
        ({"training.enable_mlflow": True}, "enable_wandb"),
        ({"training.resume_from_checkpoint": "checkpoint-5"}, "model.model_name"),
        ({"deepspeed": {"enable_deepspeed": True, "gradient_clipping": 2}}, "max_grad_norm"),
        (DPO_WITH_LORA | {"peft.lora_init_weights": "PISSA", "dpo.reference": "base"}, "DPO's reference"),
        ({"data.train.datasets.0.dataset_kwargs.dataset_text_field": 5}, "should be a name"),
        ({"data.train.datasets.0": {"dataset_path": None, "dataset_kwargs": {"data": 5}}}, "a list of rows"),
        ({"data.train": [{"path": "a", "weight": "x"}]}, "should be a number"),
        ({"training.trainer_type": "TRL_DPO", "data.train.pack": True}, "Turn it off"),
        ({"training.max_stepz": 1}, "Did you mean training.max_steps"),
        ({"model.freeze_layers": ["vision_tower"]}, "neither the model nor"),
        ({"model.freeze_layers": ["model", "lm_head"]}, "nothing to train"),
        ({"training.use_peft": True, "peft.lora_target_modules": ["none"]}, "not found"),
        ({"data.train.collator_name": "other"}, "No collator"),
    ],
)
def test_refusals_give_a_reason_and_an_alternative(oumi_file, changes, message):
    with pytest.raises(UserError, match=message):
        train(load_config(oumi_file(), changes))


def test_the_batch_is_per_device_and_bridges_keys_apply(oumi_file, rows):
    path = oumi_file({"training.trainer_kwargs.bridge": {"ema.decay": 0.5}})
    assert load_config(path).ema.decay == 0.5
    assert load_config(path, ranks=4).train.batch_size == 16
    assert load_config(path, ["parallel.tensor=2"], ranks=4).train.batch_size == 8
    changed = load_config(path, ["train.batch_size=5", "model.compile=false", f"data.train={rows}/alpaca.jsonl"], 4)
    assert (changed.train.batch_size, changed.model.compile) == (5, False)
    assert check(changed).data.sources[0].path.endswith("alpaca.jsonl")


def test_without_the_package_the_file_names_it(oumi_file, uninstall):
    path = oumi_file()
    uninstall("bridge-builders")
    with pytest.raises(ConfigError, match=r"Oumi config.*bridge-builders"):
        load_config(path)


def test_a_bridge_file_that_misspells_train_is_not_taken_for_oumi(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text("model: {source: a}\ntraining: {steps: 1}")
    with pytest.raises(ConfigError, match=r"Did you mean train\?$"):
        load_config(path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("linear", {}),
        ("cosine", {}),
        ("cosine", {"num_cycles": 0.3}),
        ("cosine_with_restarts", {"num_cycles": 3}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.1}),
        ("cosine_with_min_lr", {"min_lr": 2e-4}),
        ("constant", {}),
        ("constant_with_warmup", {}),
    ],
)
def test_schedules_are_those_of_transformers(oumi_file, name, options):
    changes = {"lr_scheduler_type": name, "lr_scheduler_kwargs": options, "warmup_ratio": 0.12, "max_steps": 20}
    config = load_config(oumi_file({"training": changes}))
    optimizer = torch.optim.SGD([torch.zeros(1)], 1e-3)
    schedule = transformers.get_scheduler(re.sub("^constant$", "constant_with_warmup", name), optimizer, 3, 20, options)
    for step in range(1, 21):
        assert learning_rate(config.optimizer, step, 20) == pytest.approx(schedule.get_last_lr()[0], abs=1e-12)
        optimizer.step()
        schedule.step()


def test_a_file_and_the_config_it_becomes_train_alike(oumi_file, tmp_path, capsys):
    changes = {"fsdp.enable_fsdp": True, "training.save_steps": 0, "training.save_epoch": True, "training.max_steps": 7}
    path = oumi_file(changes | {"training.include_performance_metrics": True, "training.logging_steps": 3})
    run_bridge("train", str(path))
    said = capsys.readouterr().out
    assert "are divided over all data-parallel ranks" in said
    assert re.search("loss covers prompts.*text_completions_only_with_padding", said)
    steps, run = read_metrics(tmp_path / "run"), tmp_path / "run"
    assert all(step["label_tokens"] == step["tokens"] - 4 for step in steps)
    assert sorted(path.name for path in run.glob("checkpoints/*")) == ["step-6", "step-7"]
    logs = read_lines(run / "metrics_rank0000.jsonl")
    assert (column(logs, "step"), logs[0]["loss"]) == ([3, 6, 7], pytest.approx(sum(column(steps)[:3]) / 3))
    assert json.loads((run / "telemetry_rank0000.json").read_text())["steps"] == 5
    load_plainly(run)

    run_bridge("recipes", "--from", str(path), f"training.output_dir={tmp_path}/again", ">", f"{tmp_path}/bridge.yaml")
    train(load_config(tmp_path / "bridge.yaml"))
    assert column(read_metrics(tmp_path / "again")) == column(steps)


def test_check_shows_notices_and_masks(oumi_file):
    report = check(load_config(oumi_file({"model.enable_liger_kernel": True})))
    assert re.search("(?s)Liger.*loss covers prompts", " ".join(report.data.notices))
    narrow = {"response_template": "assistant\n1", "end_of_turn_template": "<|im_end|>"}
    for options, trained in [({}, "12<|im_end|>"), (narrow, "2<|im_end|>")]:
        changes = {"collator_name": "text_completions_only_with_padding", "collator_kwargs": options}
        data = check(load_config(oumi_file({"data.train": changes}))).data
        assert [text for text, is_trained in data.examples[0].parts if is_trained] == [trained]
        assert "covers prompts" not in " ".join(data.notices)


def test_asking_to_dequantise_mxfp4_changes_no_config(oumi_file):
    asked = {"quantization_config": {"quant_method": "mxfp4", "dequantize": True}}
    settings = load_config(oumi_file({"model.model_kwargs": asked})).oumi
    assert settings.model_kwargs == {}
    assert "quantization_config: no effect" in " ".join(settings.notices)


def test_fields_that_others_overrule_get_a_notice(oumi_file):
    changes = {"training": {"save_epoch": True, "use_peft": True}, "model.freeze_layers": ["layers.0"]}
    notices = " ".join(load_config(oumi_file(changes)).oumi.notices)
    assert "save_epoch: no effect" in notices
    assert "freeze_layers: no effect" in notices


@pytest.mark.parametrize(
    ("target", "trained"), [(None, ["A<|im_end|>", "B<|im_end|>"]), ("final_assistant_turn", ["B<|im_end|>"])]
)
def test_the_completions_collator_masks_a_registered_sets_tokens(oumi_file, target, trained):
    messages = chat("Q", "A", "R", "B")["messages"]
    register_dataset("tokens")(lambda tokenizer, **_: [tokenizer.apply_chat_template(messages)])
    split = {"datasets": [{"dataset_name": "tokens"}], "collator_name": "text_completions_only_with_padding"}
    data = check(load_config(oumi_file({"data.train": split | {"train_target": target}}))).data
    assert [text for text, is_trained in data.examples[0].parts if is_trained] == trained


def test_pretraining_counts_blocks(oumi_file, tokenizer, tmp_path):
    changes = {
        "model": {"load_pretrained_weights": False, "model_kwargs": {"disable_dropout": True, "n_layer": 1}},
        "data.train": {"pack": True},
        "data.train.datasets.0": {"dataset_name": "HuggingFaceFW/fineweb-edu", "dataset_kwargs": {"seq_length": 64}},
    }
    train(load_config(path := oumi_file(changes, "gpt2", "documents")))
    blocks = build_dataset_mixture(configs.TrainingConfig.from_yaml(path), tokenizer, configs.DatasetSplit.TRAIN)
    labels = [sum(label >= 0 for label in block["labels"]) for block in blocks]
    assert column(read_metrics(tmp_path / "run"), "label_tokens") == [sum(labels[n : n + 4]) for n in (0, 4, 8)]
    assert sum(labels) > 0.8 * 64 * len(labels)
    assert len(load_plainly(tmp_path / "run").transformer.h) == 1


@pytest.mark.parametrize(
    ("model", "paths", "is_native"),
    [
        ("llama", ["layers.0", "embed_tokens"], True),
        ("mixtral", ["layers.1.mlp"], True),
        ("llama", ["layers.0.mlp.up_proj"], False),
    ],
)
def test_frozen_layers_stay_as_they_were(oumi_file, toy_model, tmp_path, capsys, model, paths, is_native):
    train(load_config(oumi_file({"model.freeze_layers": paths}, model)))
    assert ("trained as it is" not in capsys.readouterr().out) == is_native
    before, after = (dict(load_plainly(folder).named_parameters()) for folder in (toy_model(model), tmp_path / "run"))
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in before if any(f".{path}." in name for path in paths)}


@pytest.mark.parametrize(
    ("options", "adapter", "base"),
    [
        ({"peft_save_mode": "MERGED", "lora_target_modules": ["v_proj", "qkv_proj"]}, "adapter", None),
        ({"peft_save_mode": "MERGED", "lora_modules_to_save": ["norm"]}, "adapter", None),
        ({"peft_save_mode": "ADAPTER_AND_BASE_MODEL", "lora_init_weights": "PISSA"}, "", "base_model"),
        ({"lora_init_weights": "OLORA"}, "", None),
        ({"lora_exclude_modules": [r"layers\.0\..*"]}, "", None),
    ],
)
def test_adapters_are_saved_as_asked(oumi_file, toy_model, tmp_path, options, adapter, base):
    train(load_config(oumi_file({"training.use_peft": True, "peft": options | {"lora_r": 2}})))
    run, tokens = tmp_path / "run", torch.arange(20)[None]
    run_bridge("export", str(run), str(tmp_path / "merged"))
    expected = load_plainly(tmp_path / "merged")(tokens).logits
    assert not torch.allclose(expected, load_plainly(toy_model())(tokens).logits, atol=1e-3)
    adapted = peft.PeftModel.from_pretrained(load_plainly(run / base if base else toy_model()), run / adapter)
    assert torch.allclose(adapted(tokens).logits, expected, atol=1e-4)
    if adapter:
        assert torch.equal(load_plainly(run)(tokens).logits, expected)
    if base:
        assert torch.allclose(
            transformers.AutoModelForCausalLM.from_pretrained(run)(tokens).logits, expected, atol=1e-4
        )
    assert any(".0." in name for name in stored_tensors(run / adapter)) != ("lora_exclude_modules" in options)


@pytest.mark.parametrize(
    ("changes", "is_sharded"),
    [
        ({"fsdp": {"enable_fsdp": True, "sharding_strategy": "HYBRID_SHARD"}}, True),
        ({"fsdp": {"enable_fsdp": True, "sharding_strategy": "SHARD_GRAD_OP"}}, False),
        ({"fsdp.enable_fsdp": True, "parallel.tensor": 2}, False),
        ({"fsdp.enable_fsdp": True, "parallel.shard": False}, False),
        ({"fsdp.sharding_strategy": "FULL_SHARD"}, False),
        ({"deepspeed": {"enable_deepspeed": True, "zero_stage": "ZERO_3"}}, True),
        ({"deepspeed": {"enable_deepspeed": True, "zero_stage": 2}}, False),
        ({"parallel.shard": True}, True),
    ],
)
def test_which_settings_shard_the_weights(oumi_file, changes, is_sharded):
    assert load_config(oumi_file(), changes, ranks=2).parallel.shard == is_sharded


def test_qlora_from_a_file_and_from_a_script_start_at_the_loss_of_bitsandbytes(oumi_file, tmp_path):
    pytest.importorskip("bitsandbytes")
    changes = {"training.use_peft": True, "peft": {"q_lora": True, "bnb_4bit_quant_type": "nf4"}}
    train(load_config(oumi_file(changes, folder="file")))
    config = configs.TrainingConfig.from_yaml(oumi_file(changes))
    model = build_peft_model(build_model(config.model, config.peft), False, config.peft)
    trainer = build_all(config, model=model)
    first_rows = trainer.train_dataset.select(range(4))
    in_bitsandbytes = trainer.evaluate(first_rows)["eval_loss"]
    unquantised = build_all(config).evaluate(first_rows)["eval_loss"]
    assert abs(in_bitsandbytes - unquantised) > 1e-3
    trainer.train()
    for run in ("file/run", "run"):
        assert read_metrics(tmp_path / run)[0]["loss"] == pytest.approx(in_bitsandbytes, abs=1e-4)
    assert trainer.evaluate(first_rows)["eval_loss"] < in_bitsandbytes - 0.01
    trainer.save_model(config)
    assert stored_tensors(tmp_path / "run").keys() == stored_tensors(tmp_path / "file/run").keys()


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("llama", {"lora_modules_to_save": ["norm", "lm_head"]}),
        ("qwen3_moe", {"lora_target_parameters": ["2.mlp.experts.down_proj"]}),
    ],
)
def test_bridges_layers_train_what_peft_would(oumi_file, toy_model, tmp_path, capsys, model, options):
    path = oumi_file({"training.use_peft": True, "peft": options | {"lora_target_modules": ["q_proj"]}}, model)
    train(load_config(path))
    assert "trained as it is" not in capsys.readouterr().out
    in_peft = build_peft_model(load_plainly(toy_model(model)), False, configs.TrainingConfig.from_yaml(path).peft)
    expected = {name: tensor.shape for name, tensor in peft.get_peft_model_state_dict(in_peft).items()}
    assert {name: tensor.shape for name, tensor in stored_tensors(tmp_path / "run").items()} == expected


def test_a_run_that_began_in_pefts_layers_goes_on_there(oumi_file, tmp_path, capsys):
    path = oumi_file({"training.use_peft": True, "peft.lora_modules_to_save": ["norm"]})
    begun = load_config(path, ["training.max_steps=1"])
    begun.oumi.rules = 1
    train(begun)
    train(load_config(path))
    assert re.search("(?s)trained as it is.*trained as it is.*Resuming from step 1", capsys.readouterr().out)


def test_dpo_from_an_adapter_refers_to_it(oumi_file, tmp_path):
    train(load_config(oumi_file({"training": {"use_peft": True, "learning_rate": 0.05}}, folder="sft")))
    changes = {"model.adapter_model": str(tmp_path / "sft/run"), "training.trainer_type": "TRL_DPO"}
    train(load_config(oumi_file(changes, data="pairs")))
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


def test_dpo_cuts_the_start_of_long_prompts(oumi_file, tmp_path):
    changes = {"training": {"trainer_type": "TRL_DPO", "trainer_kwargs": {"max_prompt_length": 4, "beta": 0.5}}}
    config = load_config(oumi_file(changes, data="pairs"))
    chosen, rejected = check(config).data.examples[:2]
    assert chosen.parts == [(" 12.", False), (" 12<|im_end|>", True)]
    assert rejected.parts == [(" 12.", False), (" No.<|im_end|>", True)]
    train(config)
    first, *_, last = read_metrics(tmp_path / "run")
    assert first["loss"] == pytest.approx(0.6931, abs=1e-4)
    assert last["loss"] < first["loss"]
    load_plainly(tmp_path / "run")


def test_a_variant_that_megatrons_layers_lack_runs_as_it_is(oumi_file, tmp_path, capsys):
    train(load_config(oumi_file({"model.model_kwargs.attention_dropout": 0.1})))
    assert re.search("trained as it is, since .*attention_dropout", capsys.readouterr().out)
    assert load_plainly(tmp_path / "run").config.attention_dropout == 0.1
    run_bridge("generate", str(tmp_path / "run"), "--prompt", "Count", "--max-new-tokens", "2")


def test_a_metrics_function_runs_after_each_validation(oumi_file, rows, tmp_path):
    @register("entropy", RegistryType.METRICS_FUNCTION)
    def entropy(found):
        logits, labels = torch.tensor(found.predictions[:, :-1]), torch.tensor(found.label_ids[:, 1:])
        return {
            "entropy": torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()),
            "rows": len(labels),
        }

    changes = {"training": {"metrics_function": "entropy", "eval_strategy": "steps", "eval_steps": 2}}
    changes["data.validation.datasets"] = [{"dataset_name": str(rows / "alpaca.jsonl"), "split": "train[:5]"}]
    train(load_config(oumi_file(changes)))
    step = read_metrics(tmp_path / "run")[1]
    assert (step["val_entropy"], step["val_rows"]) == (pytest.approx(step["val_loss"], abs=1e-5), 5)


def test_scores_of_replies_and_bridge_eval_work_on_a_file(oumi_file, rows, tmp_path, capsys):
    held_out = [{"dataset_name": str(rows / "chats.jsonl"), "split": "train[:2]"}]
    path = oumi_file({"training.eval_strategy": "steps", "data.validation.datasets": held_out})
    train(load_config(path, ["eval.metrics=exact", "eval.max_new_tokens=2"]))
    last = read_metrics(tmp_path / "run")[-1]
    assert "val_exact" in last
    capsys.readouterr()
    run_bridge("eval", str(tmp_path / "run"), str(rows / "chats.jsonl"), "--metric", "loss", "--json")
    assert json.loads(capsys.readouterr().out)["loss"] < read_lines(tmp_path / "run/baseline.json")[0]["val_loss"]


def test_wandb_without_a_login_logs_offline(oumi_file, monkeypatch):
    import wandb

    from bridge.builders.engine.extras import settle

    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setattr(wandb, "login", lambda prompt, verify: False)
    assert "offline" in settle(load_config(oumi_file({"training.enable_wandb": True})), 1)[-1]
    assert os.environ["WANDB_MODE"] == "offline"


def test_the_manual_runs(toy_model, tmp_path, monkeypatch, rows):
    monkeypatch.chdir(tmp_path)
    Path("chats.jsonl").symlink_to(rows / "chats.jsonl")
    page = (ROOT / "docs/oumi.md").read_text()
    text = re.findall(r"(?ms)^```yaml\n(.*?)^```$", page)[0].replace(
        "HuggingFaceTB/SmolLM2-135M-Instruct", str(toy_model())
    )
    Path("train.yaml").write_text(text)
    run_page("docs/oumi.md", skip=("pip", "bridge verify", "bridge train train.yaml --nproc"))
    assert "reward" in read_metrics("output/short")[0]
    for output in ("output/file", "output/script"):
        assert len(read_metrics(output)) == 5
        assert any("lora_A" in name for name in transformers.AutoModelForCausalLM.from_pretrained(output).state_dict())
