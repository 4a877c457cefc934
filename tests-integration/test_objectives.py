"""KTO, IPO, SimPO, ORPO, GRPO and distillation: against TRL, and on every layout."""

import json
import math
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from bridge.errors import CheckpointError, ConfigError, DataError, ModelError
from bridge.models.language.generation.live import LiveGenerator
from bridge.models.language.generation.requests import Reply
from bridge.models.language.tiny import CHATML, more_tiny_files, write_rows
from bridge.nn import loss as fused_loss
from bridge.training.check import check
from bridge.training.overrides import override
from bridge.training.train import train
from harness.marks import slow
from harness.replies import read_baseline, read_samples
from harness.runs import assert_same_run, column, load_plainly, read_metrics

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("ignore")

STEPS = 3
ROLES = {"prompt": "user", "chosen": "assistant", "rejected": "assistant", "completion": "assistant"}
# TRL would also score the newline that ChatML puts after a reply's last token.
TEMPLATE = CHATML.replace("<|im_end|>\n", "<|im_end|>")


@pytest.fixture
def beside_trl(configure, tmp_path):
    (tmp_path / "template.jinja").write_text(TEMPLATE)
    settings = {"data.chat_template": tmp_path / "template.jinja", "optimizer.lr": 1e-4}
    return lambda recipe, changes: configure(settings | changes, recipe=recipe)


def trl_rows(config, columns=None):
    rows = [json.loads(line) for line in Path(config.data.train).read_text().splitlines()]
    as_turns = lambda key, cell: [{"role": ROLES[key], "content": cell}] if key in ROLES else cell  # noqa: E731
    return datasets.Dataset.from_list([{key: as_turns(key, row[key]) for key in columns or row} for row in rows])


def trl_arguments(config, **changes):
    return {
        "output_dir": f"{config.output}-trl",
        "max_steps": STEPS,
        "per_device_train_batch_size": config.train.batch_size,
        "train_sampling_strategy": "sequential",
        "learning_rate": config.optimizer.lr,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "bf16": False,
        "use_cpu": not torch.cuda.is_available(),
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
    } | changes


def trl_parts(config):
    source = config.model.source
    return {
        "model": load_plainly(source),
        "processing_class": AutoTokenizer.from_pretrained(source, chat_template=TEMPLATE),
    }


def assert_matches(steps, trainer, **logged):
    """Later steps agree only if the earlier ones' gradients did."""
    trainer.train()
    expected = trainer.state.log_history[:STEPS]
    assert column(steps) == pytest.approx(column(expected), abs=1e-4)
    assert column(steps, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=1e-3)
    assert min(column(steps, "grad_norm")) > 0
    for ours, theirs in logged.items():
        assert column(steps, ours) == pytest.approx(column(expected, theirs), abs=1e-3)


@pytest.mark.parametrize("loss", ["ipo", "simpo", "orpo"])
def test_each_loss_of_pairs_matches_trl(beside_trl, run, loss):
    from trl.experimental import cpo, orpo

    config = beside_trl("dpo-tiny", {"dpo": {"loss": loss, "beta": 0.7}})
    parts = trl_parts(config) | {"train_dataset": trl_rows(config)}
    arguments = trl_arguments(config, beta=0.7)
    if loss == "ipo":
        reference = load_plainly(config.model.source)
        trainer = trl.DPOTrainer(args=trl.DPOConfig(**arguments, loss_type="ipo"), ref_model=reference, **parts)
    elif loss == "simpo":
        trainer = cpo.CPOTrainer(args=cpo.CPOConfig(**arguments, loss_type="simpo", cpo_alpha=0.0), **parts)
    else:
        trainer = orpo.ORPOTrainer(args=orpo.ORPOConfig(**arguments), **parts)
    assert_matches(run(config), trainer, reward_margin="rewards/margins")


def test_kto_matches_trl(beside_trl, run, monkeypatch):
    monkeypatch.setattr(datasets.Dataset, "shuffle", lambda self, seed: self)
    weights = {"desirable_weight": 1.3, "undesirable_weight": 0.8}
    config = beside_trl("kto-tiny", {"kto": weights, "optimizer.lr": 1e-3})
    arguments = trl.KTOConfig(**trl_arguments(config, **weights))
    reference = load_plainly(config.model.source)
    trainer = trl.KTOTrainer(args=arguments, ref_model=reference, train_dataset=trl_rows(config), **trl_parts(config))
    steps = run(config)
    assert steps[-1]["kl"] > 0.1
    assert_matches(steps, trainer, kl="kl")


def fixed_reply(prompt, member, stop_token):
    """The last member is cut off, and the replies to some prompts are all alike."""
    if len(prompt) % 3 == 0:
        return [40, 41, stop_token]
    tokens = [30 + (len(prompt) * 7 + member * 3 + place) % 50 for place in range(8)]
    return tokens if member == 3 else [*tokens[: 1 + 2 * member], stop_token]


def sum_of_ids(completion_ids, **_):
    return [sum(ids) % 5 for ids in completion_ids]


def long_reply(completions, **_):
    return [len(reply if isinstance(reply, str) else reply[0]["content"]) for reply in completions]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"loss": "grpo", "beta": 0.3, "temperature": 0.7}, {"loss_type": "grpo", "beta": 0.3, "temperature": 0.7}),
        (
            {"loss": "dr_grpo", "skip_cut_off": True},
            {"loss_type": "dr_grpo", "scale_rewards": "none", "mask_truncated_completions": True},
        ),
        slow({"skip_cut_off": True, "beta": 0.3}, {"mask_truncated_completions": True, "beta": 0.3}),
    ],
)
def test_grpo_on_fixed_rollouts_matches_trl(beside_trl, monkeypatch, ours, theirs):
    config = beside_trl(
        "grpo-tiny", {"grpo": {"rewards": [], "reward_weights": [1, 0.25], **ours}, "optimizer.lr": 1e-3}
    )
    parts = trl_parts(config)
    stop = parts["processing_class"].eos_token_id

    def generate(self, prompts, max_new_tokens, temperature):
        written = [[fixed_reply(prompt.sequence, member, stop) for member in range(4)] for prompt in prompts]
        return [[Reply(tokens, tokens[-1] != stop) for tokens in group] for group in written]

    class FixedTrainer(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            return [fixed_reply(ids, row % 4, stop) for row, ids in enumerate(prompt_ids)], None, None

    monkeypatch.setattr(LiveGenerator, "__call__", generate)
    train(config, rewards=[sum_of_ids, long_reply])
    sizes = {"per_device_train_batch_size": 24, "num_generations": 4, "max_completion_length": 8}
    arguments = trl.GRPOConfig(
        **trl_arguments(config, **sizes, **theirs), shuffle_dataset=False, reward_weights=[1, 0.25]
    )
    trainer = FixedTrainer(
        reward_funcs=[sum_of_ids, long_reply], args=arguments, train_dataset=trl_rows(config, ["prompt"]), **parts
    )
    logged = {"reward": "reward", "reply_length": "completions/mean_length", "cut_off": "completions/clipped_ratio"}
    assert_matches(read_metrics(config.output), trainer, **logged)


@pytest.mark.parametrize(
    ("settings", "beta"),
    [({"loss": "forward_kl"}, 0.0), ({"loss": "reverse_kl"}, 1.0), ({"loss": "jsd", "teacher_share": 0.3}, 0.3)],
)
def test_distillation_matches_trl(beside_trl, run, monkeypatch, settings, beta):
    from trl.experimental import gkd

    monkeypatch.setitem(fused_loss.LOGITS_PER_CHUNK, "cpu", 8 * 320 * 50)  # several chunks
    config = beside_trl("distill-tiny", {"distill": settings})
    rows = trl_rows(config).map(
        lambda row: {"messages": row["prompt"] + row["completion"]}, remove_columns=["prompt", "completion"]
    )
    arguments = gkd.GKDConfig(**trl_arguments(config, beta=beta, lmbda=0.0, temperature=1.0))
    teacher = load_plainly(config.distill.teacher)
    assert_matches(
        run(config), gkd.GKDTrainer(teacher_model=teacher, args=arguments, train_dataset=rows, **trl_parts(config))
    )


ON_POLICY = {"distill.on_policy": True}
WITH_KL = {"grpo.beta": 0.1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "model", "ranks", "changes"),
    [
        ("grpo-tiny", "llama", 2, {}),
        slow("grpo-tiny", "mistral", 4, {"parallel": {"context": 2, "pipeline": 2}, **WITH_KL}),
        ("grpo-tiny", "gemma2", 2, {"lora.rank": 4, **WITH_KL}),
        ("kto-tiny", "llama", 2, {"parallel.context": 2}),
        slow("kto-tiny", "llama", 4, {"parallel": {"context": 2, "pipeline": 2}}),
        slow("distill-tiny", "llama", 4, {"parallel": {"tensor": 2, "pipeline": 2}, "distill.on_policy": 0.5}),
        ("distill-tiny", "gpt2", 2, {"lora.rank": 4, **ON_POLICY}),
        ("dpo-tiny", "llama", 2, {"parallel.context": 2, "dpo.loss": "orpo"}),
        slow("grpo-tiny", "nemotron_h", 2, {"parallel.tensor": 2, "grpo.loss": "grpo"}),
        slow("grpo-tiny", "mixtral", 2, {"parallel.expert": 2, "train.batch_size": 1}),
        slow("grpo-tiny", "llama", 3, {"train.batch_size": 2, "data.pack": False}),
        slow("kto-tiny", "gpt2", 3, {"lora.rank": 4}),
        slow("distill-tiny", "qwen3", 2, {"parallel.context": 2, "distill.loss": "reverse_kl", **ON_POLICY}),
    ],
)
def test_a_resumed_run_on_several_ranks_equals_one_process(configure, run, recipe, model, ranks, changes):
    changes = changes | {"data.validation_share": 0.06, "optimizer.lr": 3e-4}
    config = configure(changes | {"train.micro_batch_tokens": 150}, model, recipe)
    run(override(config, {"train.steps": 2}), ranks)
    steps = run(config, ranks)
    expected = run(
        configure(changes | {"parallel": {"tensor": 1, "pipeline": 1, "context": 1, "expert": 1}}, model, recipe)
    )
    assert_same_run(steps, expected)
    assert max(column(steps, "grad_norm")) > 0
    validated = {name: value for name, value in expected[-1].items() if name.startswith("val_")}
    assert validated
    assert {name: steps[-1][name] for name in validated} == pytest.approx(validated, abs=1e-4)


def test_grpo_raises_its_reward_and_logs_rollouts(configure, run):
    changes = {
        "train.steps": 12,
        "optimizer.lr": 1e-2,
        "data.validation_share": 0.1,
        "grpo.rewards": "pattern:^.?[0-9]",
    }
    config = configure(changes | {"grpo.group_size": 16, "train.patience": 5}, recipe="grpo-tiny")
    steps = run(config)
    assert steps[0]["reward"] < 0.3 < 0.8 < steps[-1]["reward"]
    assert read_baseline(config.output)["val_reward"] < 0.3 < 0.8 < steps[-1]["val_reward"]
    rollouts = [sample for sample in read_samples(config.output) if sample["kind"] == "rollout"]
    assert [sample["step"] for sample in rollouts] == [step for step in range(1, 13) for _ in range(2)]


def test_a_step_in_which_no_reply_is_better_changes_nothing(configure, run):
    steps = run(configure({"grpo.rewards": "pattern:never written"}, recipe="grpo-tiny"))
    assert column(steps) == column(steps, "grad_norm") == column(steps, "reward_std") == [0, 0, 0]


def raises_on_the_second_row(prompts, completions, level):
    return [1 / (2 - number) for number in level]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (raises_on_the_second_row, r"rows.jsonl, line 2: raises_on_the_second_row raised ZeroDivisionError"),
        (
            lambda level, **_: [math.inf if n == 3 else 0 for n in level],
            r"line 3: <lambda> gave inf, which is no finite",
        ),
        (lambda completions: 1.0, "line 1: <lambda> should give a list with a number for each of the 4"),
        (lambda completions: [None] * 4, "line 1: every reward gave None"),
        ("number", "line 1 has no reply or answer column"),
    ],
)
def test_a_failing_reward_names_its_row(configure, tmp_path, reward, message):
    write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Say {level}.", "level": level} for level in (1, 2, 3)])
    with pytest.raises(DataError, match=message):
        train(configure({"data.train": tmp_path / "rows.jsonl"}, recipe="grpo-tiny"), rewards=[reward])


def test_a_row_without_its_answer_is_found_before_training(configure, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [*[{"prompt": "One?", "answer": 1}] * 99, {"prompt": "Two?", "answer": ""}])
    with pytest.raises(DataError, match="line 100 has no reply or answer"):
        check(configure({"data.train": tmp_path / "rows.jsonl", "grpo.rewards": "exact"}, recipe="grpo-tiny"))


def test_rows_stay_within_a_table_of_positions(configure, toy_model, run, tmp_path):
    short = toy_model("gpt2", max_position_embeddings=64)
    rows = [("Why?" * 8, "No."), ("Hm?", "Yes." * 8)]
    write_rows(tmp_path / "rows.jsonl", [{"prompt": ask, "completion": say, "label": True} for ask, say in rows])
    run(configure({"model.source": short, "data.train": tmp_path / "rows.jsonl", "train.steps": 1}, recipe="kto-tiny"))
    with pytest.raises(ConfigError, match=r"distill.teacher: it has 64 positions"):
        check(configure({"distill.teacher": short}, recipe="distill-tiny"))


def test_a_teacher_with_another_vocabulary_is_refused(configure, tmp_path):
    teacher = load_plainly(more_tiny_files() / "teacher")
    tokenizer = AutoTokenizer.from_pretrained(more_tiny_files() / "teacher")
    tokenizer.add_tokens(["<other>"])
    for part in (teacher, tokenizer):
        part.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=r"distill.teacher: its vocabulary .* differ in '<other>'"):
        check(configure({"distill.teacher": tmp_path}, recipe="distill-tiny"))
    assert check(configure(recipe="distill-tiny")).memory["teacher"] > 0


@pytest.mark.parametrize(
    ("recipe", "changes", "message"),
    [
        ("sft-tiny", {"grpo.rewards": "json"}, "grpo.rewards is set, but this run's objective is sft"),
        ("grpo-tiny", {"grpo.rewards": []}, "grpo.rewards is not set"),
        ("grpo-tiny", {"grpo.rewards": "numbre"}, "Did you mean number"),
        ("grpo-tiny", {"grpo.rewards": "pattern:("}, "is no regular expression"),
        ("grpo-tiny", {"grpo.rewards": "nowhere:f"}, "nowhere:f cannot be imported"),
        ("grpo-tiny", {"grpo.reward_weights": [1, 2]}, "2 weights for 1 rewards"),
        ("kto-tiny", {"train.batch_size": 1}, "must be 2 or more"),
        ("dpo-tiny", {"train.loss": "math:exp"}, "objective=dpo does not use"),
        ("sft-tiny", {"eval.metrics": "exact"}, "this run has none"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(configure, recipe, changes, message):
    with pytest.raises(ConfigError, match=message):
        check(configure(changes, recipe=recipe))


def test_a_run_keeps_its_objective(configure, run):
    config = configure({"train.steps": 1})
    run(config)
    with pytest.raises(CheckpointError, match="objective has changed"):
        run(override(config, {"objective": "distill", "distill.teacher": config.model.source, "train.steps": 2}))
