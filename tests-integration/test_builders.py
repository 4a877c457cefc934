"""Oumi's scripts and files against TRL, and across layouts."""

import copy

import datasets
import pytest
import torch

from bridge.builders import build_reward_functions
from bridge.builders.configs import TrainingConfig
from bridge.builders.registry import REGISTRY, RegistryType, register
from bridge.models.language.generation.live import LiveGenerator
from bridge.models.language.generation.requests import Reply
from bridge.models.language.tiny import exercises, write_rows
from bridge.training.recipes import load_config
from bridge.training.verify import verify
from harness.builders import (
    build_all,
    chat,
    read_lines,
    run_script,
    run_sharded_script,
    watch_script,
    write_config,
    write_data,
)
from harness.marks import slow
from harness.runs import assert_same_run, column, load_plainly, read_metrics

trl = pytest.importorskip("trl")

LORA = {"training.use_peft": True, "peft": {"lora_r": 4, "lora_target_modules": ["q_proj", "down_proj"]}}


@pytest.fixture
def file(tmp_path, toy_model):
    rows = write_data(tmp_path)
    return lambda changes, data="chats": write_config(tmp_path, toy_model(), rows / f"{data}.jsonl", changes)


def trl_arguments(kind, folder, accumulation=2, **settings):
    return kind(
        output_dir=folder / "trl",
        max_steps=5,
        per_device_train_batch_size=4 // accumulation,
        gradient_accumulation_steps=accumulation,
        train_sampling_strategy="sequential",
        learning_rate=1e-3,
        lr_scheduler_type="cosine",
        warmup_steps=2,
        weight_decay=0.1,
        logging_steps=1,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        **settings,
    )


SCHEDULE = {"training": {"max_steps": 5, "lr_scheduler_type": "cosine", "warmup_steps": 2, "weight_decay": 0.1}}


def assert_trained_alike(ours, theirs):
    expected = theirs.state.log_history[:5]
    assert column(ours.state.log_history) == pytest.approx(column(expected), abs=1e-4)
    assert column(ours.state.log_history, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=1e-3)
    tokens = torch.arange(30)[None]
    first, second = (trainer.model.cpu().eval()(tokens).logits for trainer in (ours, theirs))
    assert torch.allclose(first, second, atol=2e-3)


@pytest.mark.parametrize("changes", [{}, LORA, LORA | {"peft.lora_modules_to_save": ["norm"]}])
def test_sft_matches_trl(file, tmp_path, changes):
    ours = build_all(TrainingConfig.from_yaml(file(SCHEDULE | changes | {"model.model_max_length": 100})))
    rows = datasets.Dataset.from_list(read_lines(tmp_path / "chats.jsonl"))
    arguments = trl_arguments(trl.SFTConfig, tmp_path, max_length=100)
    theirs = trl.SFTTrainer(copy.deepcopy(ours.model), arguments, None, rows, processing_class=ours.processing_class)
    theirs.train()
    ours.train()
    assert_trained_alike(ours, theirs)


@pytest.mark.parametrize("changes", [LORA | {"peft.lora_dropout": 0.5}, LORA | {"peft.lora_modules_to_save": ["norm"]}])
def test_dpo_matches_trl(file, tmp_path, changes):
    settings = {"training.trainer_type": "TRL_DPO", "training.trainer_kwargs.beta": 0.2}
    ours = build_all(TrainingConfig.from_yaml(file(SCHEDULE | settings | changes, "pairs")))
    arguments, rows = trl_arguments(trl.DPOConfig, tmp_path, beta=0.2), ours.train_dataset
    theirs = trl.DPOTrainer(
        copy.deepcopy(ours.model), None, arguments, train_dataset=rows, processing_class=ours.processing_class
    )
    theirs.train()
    ours.train()
    assert_trained_alike(ours, theirs)


def with_trained_adapter(trainer):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in trainer.model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.1, generator=generator)
    return trainer


@pytest.mark.parametrize("changes", [LORA, slow(LORA | {"peft.lora_modules_to_save": ["norm"]})])
def test_ipo_from_a_trained_adapter_matches_trl(file, tmp_path, changes):
    settings = {"training.trainer_type": "TRL_DPO", "training.trainer_kwargs": {"loss_type": "ipo", "beta": 0.5}}
    ours = with_trained_adapter(build_all(TrainingConfig.from_yaml(file(SCHEDULE | settings | changes, "pairs"))))
    arguments = trl_arguments(trl.DPOConfig, tmp_path, loss_type="ipo", beta=0.5)
    train_both(ours, trl.DPOTrainer, arguments)


def train_both(ours, kind, arguments, **others):
    parts = {"train_dataset": ours.train_dataset, "processing_class": ours.processing_class}
    theirs = kind(model=copy.deepcopy(ours.model), args=arguments, **parts, **others)
    theirs.train()
    ours.train()
    assert_trained_alike(ours, theirs)


@pytest.mark.parametrize("is_chat", [False, True])
def test_kto_matches_trl(file, tmp_path, monkeypatch, is_chat):
    monkeypatch.setattr(datasets.Dataset, "shuffle", lambda self, seed: self)
    rows = [{"prompt": q, "completion": f" {a}", "label": n % 3 > 0} for n, (q, a) in enumerate(exercises(24))]
    for row in rows if is_chat else ():
        question, answer = chat(row["prompt"], row["completion"].strip())["messages"]
        row |= {"prompt": [question], "completion": [answer]}
    write_rows(tmp_path / "labelled.jsonl", rows)
    options = {"beta": 0.3, "undesirable_weight": 2.0}
    settings = {"training.trainer_type": "TRL_KTO", "training.trainer_kwargs": options}
    ours = with_trained_adapter(build_all(TrainingConfig.from_yaml(file(SCHEDULE | settings | LORA, "labelled"))))
    if is_chat:  # TRL also trains the newline after a turn's end, where a model has stopped
        ours.processing_class.chat_template = ours.processing_class.chat_template.replace("<|im_end|>\n", "<|im_end|>")
    train_both(ours, trl.KTOTrainer, trl_arguments(trl.KTOConfig, tmp_path, accumulation=1, **options))


@pytest.mark.parametrize("is_chat", [False, True])
def test_grpo_on_fixed_rollouts_matches_trl(file, tmp_path, monkeypatch, is_chat):
    prompts = [chat(question)["messages"] if is_chat else question for question, _ in exercises(12)]
    write_rows(tmp_path / "prompts.jsonl", [{"prompt": prompt, "weight_of_row": 2} for prompt in prompts])

    @register("weighted_ids", RegistryType.REWARD_FUNCTION)
    def weighted_ids(completion_ids, weight_of_row, modulus, **_):
        return [weight * (sum(ids) % modulus) for ids, weight in zip(completion_ids, weight_of_row, strict=True)]

    options = {"loss_type": "dr_grpo", "beta": 0.1, "reward_weights": [1, 0.5], "shuffle_dataset": False}
    grpo = {"num_generations": 2, "max_completion_length": 6}
    settings = {
        "training.trainer_type": "TRL_GRPO",
        "training.trainer_kwargs": options,
        "training.grpo": grpo,
        "training.reward_functions": ["weighted_ids", "soft_5tokens_completions"],
        "training.reward_function_kwargs": {"weighted_ids": {"modulus": 7}},
    }
    try:
        config = TrainingConfig.from_yaml(file(SCHEDULE | settings | LORA, "prompts"))
        rewards = build_reward_functions(config.training)
        ours = build_all(config, reward_funcs=rewards)
    finally:
        REGISTRY.clear()
    stop = ours.processing_class.eos_token_id

    def reply(prompt, member):
        return [*range(40 + len(prompt), 42 + len(prompt) + 2 * member), stop]

    def generate(self, prompts, max_new_tokens, temperature):
        return [[Reply(reply(prompt.sequence, member), False) for member in range(2)] for prompt in prompts]

    class FixedTrainer(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            return [reply(ids, row % 2) for row, ids in enumerate(prompt_ids)], None, None

    monkeypatch.setattr(LiveGenerator, "__call__", generate)
    arguments = trl_arguments(trl.GRPOConfig, tmp_path, accumulation=1, temperature=0.9, **options, **grpo)
    train_both(ours, FixedTrainer, arguments, reward_funcs=rewards)


def test_gkd_with_a_teacher_in_memory_matches_trl(file, tmp_path, toy_model):
    from trl.experimental import gkd

    settings = {"training.trainer_type": "TRL_GKD", "training.gkd": {"lmbda": 0, "beta": 0.3}}
    teacher = load_plainly(toy_model(num_hidden_layers=1))
    ours = build_all(TrainingConfig.from_yaml(file(SCHEDULE | settings)), teacher_model=teacher)
    ours.processing_class.chat_template = ours.processing_class.chat_template.replace("<|im_end|>\n", "<|im_end|>")
    arguments = trl_arguments(gkd.GKDConfig, tmp_path, accumulation=1, lmbda=0, beta=0.3)
    train_both(ours, gkd.GKDTrainer, arguments, teacher_model=teacher)


@pytest.mark.parametrize(
    "changes",
    [
        {"fsdp.enable_fsdp": True},
        slow({"deepspeed": {"enable_deepspeed": True, "zero_stage": "ZERO_3"}, "peft.q_lora": True} | LORA),
    ],
)
def test_a_sharded_file_equals_one_process(file, run, tmp_path, changes):
    path = file(changes | {"training.trainer_kwargs.bridge": {"train.batch_size": 4}})
    sharded = load_config(path, ranks=2)
    assert sharded.parallel.shard
    whole = load_config(path, {"parallel.shard": False, "output": tmp_path / "whole"})
    assert_same_run(run(sharded, 2), run(whole))


@pytest.mark.parametrize("kind", ["mapped", slow("metrics"), "loss"])
def test_a_sharded_script_equals_one_process(file, tmp_path, workers, need_devices, kind):
    need_devices(2)
    path = file({"fsdp.enable_fsdp": True, "training.trainer_kwargs.bridge": {"train.batch_size": 3}})
    first, second = workers.run(2, run_sharded_script, path, kind, tmp_path / "two")
    single = run_sharded_script(path, kind, tmp_path / "one", shard=False)
    assert_same_run(read_metrics(tmp_path / "two"), read_metrics(tmp_path / "one"))
    assert first == second == pytest.approx(single, abs=1e-4)


def test_verify_takes_an_oumi_file(file, run):
    changes = {"data.train.pack": True, "model.model_max_length": 128, "model.freeze_layers": ["embed_tokens"]}
    config = load_config(file(changes), ["parallel.pipeline=2", "training.warmup_ratio=0.5"])
    results = list(verify(config, 2, launcher=run))
    assert [result.name for result in results if result.loss_difference is None or not result.holds] == []


def test_a_script_on_two_ranks_equals_one(file, tmp_path, workers, need_devices):
    """Each rank draws adapters of its own. Their B is zero, so the first loss is the same whichever is kept."""
    need_devices(2)
    changes = {"training.trainer_kwargs.bridge": {"parallel.tensor": 2}, "training.output_dir": str(tmp_path / "two")}
    first, second = workers.run(2, run_script, file(LORA | changes))
    assert first == second
    assert all(any(values) for name, values in first.items() if "lora_B" in name)
    run_script(file(LORA))
    assert read_metrics(tmp_path / "two")[0]["loss"] == pytest.approx(
        read_metrics(tmp_path / "run")[0]["loss"], abs=1e-4
    )

    halves = {"training.gradient_accumulation_steps": 1, "training.output_dir": str(tmp_path / "halves")}
    workers.run(2, run_script, file(halves))
    run_script(file({"training.output_dir": str(tmp_path / "one")}))
    assert_same_run(read_metrics(tmp_path / "halves"), read_metrics(tmp_path / "one"))


def test_collated_batches_on_two_ranks_equal_one(tmp_path, workers, need_devices):
    """A vision-language script, with a step of three rows: one rank has a pass with nothing of its own."""
    need_devices(2)
    tiny = pytest.importorskip("bridge.models.nemotron_omni.tiny")
    model = tiny.write_llava(tmp_path / "model")
    tiny.picture("red", 40, 40).save(tmp_path / "red.png")
    rows = [
        {"question": "Which?" * n, "answer": "Red."} | ({"image": "red.png"} if n % 2 else {}) for n in range(1, 10)
    ]
    changes = {
        "data.train.collator_name": "vision_language_with_padding",
        "training": {"per_device_train_batch_size": 1, "trainer_kwargs": {"bridge": {"train.batch_size": 3}}},
    }
    data = write_rows(tmp_path / "rows.jsonl", rows)
    one, two = (write_config(tmp_path / name, model, data, changes) for name in ("one", "two"))
    run_script(one)
    workers.run(2, run_script, two)
    assert_same_run(read_metrics(tmp_path / "two/run"), read_metrics(tmp_path / "one/run"))


@pytest.mark.parametrize("layout", [slow({}), {"parallel.tensor": 2}, slow({"parallel.pipeline": 2})], ids=str)
def test_a_callback_on_one_rank_sees_the_whole_trained_model(file, workers, need_devices, layout):
    need_devices(2)
    workers.run(2, watch_script, file({"training.trainer_kwargs.bridge": layout}))
