"""GRPO and distillation from Oumi's files, and its reward functions. Those that TRL can judge are tested beside it."""

import math

import pytest

from bridge.builders import build_reward_functions
from bridge.builders.configs import TrainingParams
from bridge.builders.registry import REGISTRY, RegistryType, register
from bridge.builders.rewards import find_reward
from bridge.errors import UserError
from bridge.models.language.tiny import write_rows
from bridge.training.check import check
from bridge.training.export import export
from bridge.training.recipes import load_config
from bridge.training.train import train
from harness.builders import build_all, read_lines
from harness.runs import assert_same_run, column, read_metrics

ALPACA_ROW = {"instruction": "Count 3 from 5.", "input": "", "output": "5 6 7"}
GRPO = {"trainer_type": "TRL_GRPO", "grpo": {"num_generations": 2, "max_completion_length": 4}}
ACTOR = {"ppo_mini_batch_size": 2, "use_kl_loss": True, "ppo_micro_batch_size_per_gpu": 1}
VERL = {
    "trainer_type": "VERL_GRPO",
    "reward_functions": ["gsm8k"],
    "verl_config_overrides": {
        "data": {"train_batch_size": 4, "max_response_length": 4},
        "actor_rollout_ref": {"actor": ACTOR, "rollout": {"n": 3}},
    },
}


@pytest.mark.parametrize(
    ("name", "reply", "columns", "expected"),
    [
        ("soft_5tokens_completions", "a b c d e", {"target": [1]}, 1),
        ("soft_10tokens_completions", "a b c d ", {}, 0.5 * math.exp(0.5)),
        ("sharp_20tokens_completions", [{"content": "a b"}], {}, -18),
        ("count_letters", [{"content": r"\boxed{3}"}], {"letter_count": [3]}, 0),
        ("count_letters", [{"content": r"\boxed{5}"}], {"letter_count": [3]}, -1.6),
        ("count_letters", [{"content": r"\boxed{3} \boxed{3}"}], {"letter_count": [3]}, -3),
    ],
)
def test_rewards_in_trls_convention(name, reply, columns, expected):
    assert find_reward(name)(completions=[reply], prompts=["?"], **columns) == [pytest.approx(expected)]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("<answer>(9 - 3) * 2</answer>", 1),
        ("<answer>-(3 - 9) * 2</answer>", 1),
        ("<answer>9 + 3</answer>", 0.1),
        ("<answer>9 ** 3 ** 2</answer>", 0.1),
        ("<answer>(9 - 3) * </answer>", 0.1),
        ("<answer>abs(9 - 3) * 2</answer>", 0.1),
        ("<answer>(9 - 3) * 2</answer>\nDone.", 0),
    ],
)
def test_countdown(reply, expected):
    reward = find_reward("countdown", {"format_score": 0.1})
    assert reward(solution_str=reply, ground_truth={"numbers": [2, 3, 9], "target": 12}) == expected


def test_gsm8k():
    strict, flexible = (find_reward("gsm8k", {"method": method}) for method in ("strict", "flexible"))
    replies = ["#### 3 #### 1,200", "#### 7", "It is 1200"]
    assert [strict(solution_str=reply, ground_truth="1200") for reply in replies] == [1, 0, 0]
    assert flexible(solution_str=replies[2], ground_truth="1200") == 1


def test_a_grpo_file_trains_as_its_script_and_exports_without_its_reward(oumi, tmp_path):
    register("first_id", RegistryType.REWARD_FUNCTION)(lambda completion_ids, **_: [ids[0] for ids in completion_ids])
    build_all(oumi({"training": GRPO | {"reward_functions": ["first_id"]}})).train()
    train(load_config(tmp_path / "oumi.yaml", {"output": tmp_path / "file"}))
    script, file = (read_metrics(tmp_path / name) for name in ("run", "file"))
    assert_same_run(script, file)
    assert column(script, "reward") == column(file, "reward")
    assert min(column(file, "grad_norm")) > 0
    REGISTRY.clear()
    export(tmp_path / "file", tmp_path / "export")


def test_a_step_has_trls_number_of_replies(oumi_file):
    path = oumi_file({"training": GRPO | {"reward_functions": ["gsm8k"]}})
    assert load_config(path, ranks=4).train.batch_size == 8
    rounded = load_config(path, ["training.grpo.num_generations=3"])
    assert rounded.train.batch_size == 2
    assert "4 replies a step are rounded up to groups of 3" in " ".join(rounded.oumi.notices)


def test_verl_calls_a_reward_in_its_own_way(oumi_file, tmp_path):
    calls = []

    @register("gsm8k", RegistryType.REWARD_FUNCTION)
    def reward(data_source, solution_str, ground_truth, extra_info):
        calls.append((data_source, ground_truth, extra_info["question"]))
        return {"score": len(solution_str)}

    rows = write_rows(tmp_path / "sums.jsonl", [{"question": "Sum?", "answer": "So.\n#### 1,200"}] * 4)
    source = {"dataset_name": "openai/gsm8k", "dataset_path": str(rows)}
    config = load_config(oumi_file({"training": VERL | {"max_steps": 1}, "data.train.datasets": [source]}))
    assert (config.grpo.beta, config.optimizer.weight_decay, config.optimizer.schedule) == (0.001, 0.01, "constant")
    train(config)
    assert column(read_metrics(tmp_path / "run"), "step") == [1, 2]
    assert calls == [("gsm8k", "1200", "Sum?")] * 4 * 3


@pytest.mark.parametrize(
    ("name", "row", "shown"),
    [
        ("trl-lib/tldr", {"prompt": " TL;DR: ", "completion": " Short."}, "TL;DR:"),
        ("d1shs0ap/countdown", {"nums": [2, 3], "target": 6}, "Reach 6 from the numbers [2, 3]"),
        (
            "oumi-ai/oumi-letter-count",
            {"messages": [{"role": "user", "content": "How many?"}], "metadata": {"letter_count_integer": 2}},
            "\\boxed{42}",
        ),
    ],
)
def test_oumis_sets_of_prompts(oumi_file, name, row, shown):
    source = {"dataset_name": name, "dataset_kwargs": {"data": [row]}}
    path = oumi_file({"training": GRPO | {"reward_functions": ["gsm8k"]}, "data.train.datasets": [source]})
    ((text, is_trained),) = check(load_config(path)).data.examples[0].parts
    assert text == shown if name == "trl-lib/tldr" else shown in text
    assert not is_trained


def test_a_number_among_plain_replies_gets_no_template_either(oumi_file):
    rows = [{"prompt": "One: ", "completion": reply, "label": True} for reply in ("1", 1)]
    source = {"dataset_name": "rows", "dataset_kwargs": {"data": rows}}
    path = oumi_file({"training.trainer_type": "TRL_KTO", "data.train.datasets": [source]})
    first, second = check(load_config(path)).data.examples
    assert first.parts == second.parts == [("One: ", False), ("1<|im_end|>", True)]


@pytest.mark.parametrize(("trainer", "temperatures"), [("gkd", (1.0, 0.9)), ("gold", (0.9, None))])
def test_distillation_from_a_file(oumi_file, toy_model, tmp_path, trainer, temperatures):
    length = "max_new_tokens" if trainer == "gkd" else "max_completion_length"
    changes = {
        "training": {"trainer_type": f"TRL_{trainer}", "max_steps": 6, "learning_rate": 0.01, "eval_strategy": "steps"},
        f"training.{trainer}": {"teacher_model_name_or_path": str(toy_model("qwen3")), length: 4},
        "model.freeze_layers": ["layers.0"],  # which is not meant for the teacher
        "data.validation.datasets": [{"dataset_name": "text_sft", "dataset_kwargs": {"data": [ALPACA_ROW]}}],
        "data.train.datasets.0.dataset_kwargs": {"return_conversations": True, "return_conversations_format": "dict"},
    }
    config = load_config(oumi_file(changes))
    assert (config.distill.temperature, config.distill.sampling_temperature) == temperatures
    train(config)
    (baseline,) = read_lines(tmp_path / "run/baseline.json")
    assert read_metrics(tmp_path / "run")[-1]["val_loss"] < baseline["val_loss"]


@pytest.mark.parametrize(
    ("training", "message"),
    [
        (GRPO, "reward_functions: it is empty"),
        (GRPO | {"reward_functions": ["gsm8"]}, "Did you mean gsm8k"),
        (GRPO | {"grpo": {"repetition_penalty": 1.2}}, "repetition_penalty"),
        (GRPO | {"trainer_kwargs": {"num_iterations": 2}}, "no such argument"),
        (GRPO | {"trainer_kwargs": {"scale_rewards": "batch"}}, "group or none"),
        ({"trainer_type": "TRL_DPO", "trainer_kwargs": {"loss_type": ["sigmoid", "sft"]}}, "sigmoid or ipo"),
        ({"trainer_type": "TRL_GKD"}, "gkd.teacher_model_name_or_path"),
        ({"trainer_type": "TRL_GKD", "gkd": {"seq_kd": True}}, "bridge generate"),
        ({"trainer_type": "TRL_GOLD", "gold": {"use_uld_loss": True}}, "student's tokenizer"),
        (VERL | {"verl_config_overrides": {}}, r"rollout\.n: it is 1"),
        (VERL | {"verl_config_overrides.actor_rollout_ref.actor.entropy_coeff": 0.1}, "has only 0"),
        (VERL | {"verl_config_overrides.algorithm.gamma": 0.9}, "may change what is learnt"),
        (VERL | {"verl_config_overrides.data.train_batch_size": 3}, "does not divide"),
    ],
)
def test_what_would_learn_otherwise_is_refused(oumi_file, training, message):
    with pytest.raises(UserError, match=message):
        load_config(oumi_file(), {f"training.{key}": value for key, value in training.items()})


def test_options_need_a_listed_reward():
    with pytest.raises(ValueError, match="has other, which reward_functions does not list"):
        build_reward_functions(TrainingParams(reward_functions=["gsm8k"], reward_function_kwargs={"other": {}}))
