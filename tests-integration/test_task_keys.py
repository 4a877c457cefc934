"""Each task's config has only the keys that the task reads, and still opens files that hold the others."""

import pytest
import yaml
from pydantic import ValidationError

from bridge.errors import ConfigError
from bridge.models.bagel.config import BagelConfig
from bridge.training.config import ConfigContainer, DpoConfig, TrainConfig
from bridge.training.overrides import config_class, config_keys, override
from bridge.training.recipes import load_config
from bridge.yaml_values import to_yaml

FOR_TEXT = {
    "objective": "kto",
    "dpo.beta": "0.2",
    "kto.beta": "0.2",
    "grpo.group_size": "4",
    "distill.on_policy": "true",
    "eval.metrics": "exact",
    "train.loss": "mine:loss",
    "train.cache_tokens": "64",
    "model.add_tokens": "<a>",
    "model.backend": "transformers",
    "data.loss_on": "all",
    "data.columns.prompt": "question",
    "data.template_options": "{a: 1}",
}
LACKED = {
    "wan": FOR_TEXT,
    "bagel": FOR_TEXT | {"train.preview": "[Hi]", "data.validation_share": "0.1"},
    "vlm": {"model.add_tokens": "<a>"},
    "omni": {"model.add_tokens": "<a>"},
    "oumi": {"model.add_tokens": "<a>", "data.validation_share": "0.1"},
    "oumi-vlm": {"model.add_tokens": "<a>", "data.validation_share": "0.1"},
}


def with_every_inherited_key(values, inherited):
    """As release 0.1 wrote a config."""
    merged = inherited | values
    for name, value in values.items():
        if isinstance(value, dict) and isinstance(inherited.get(name), dict):
            merged[name] = with_every_inherited_key(value, inherited[name])
    return merged


@pytest.mark.parametrize("task", LACKED)
def test_a_key_that_a_task_lacks_is_not_printed_and_is_refused_by_name(task, tmp_path):
    kind = config_class(task)
    assert set(LACKED[task]) <= set(config_keys(ConfigContainer))
    assert set(LACKED[task]).isdisjoint(config_keys(kind))
    assert ("grpo" in yaml.safe_load(kind().to_yaml())) == ("objective" not in LACKED[task])
    path = tmp_path / "run.yaml"
    for key, value in LACKED[task].items():
        path.write_text(f"task: {task}")
        with pytest.raises(ConfigError, match=f"^{key} .*leave {key} unset"):
            load_config(path, [f"{key}={value}"])
        path.write_text(f"task: {task}\n{key}: {value}")
        with pytest.raises(ConfigError, match=f"run.yaml: {key} .*leave {key} unset"):
            load_config(path)


@pytest.mark.parametrize("task", LACKED)
def test_a_file_that_holds_such_keys_at_their_defaults_opens(task, tmp_path):
    config = config_class(task)()
    values = with_every_inherited_key(config.model_dump(mode="json"), ConfigContainer().model_dump(mode="json"))
    (tmp_path / "run.yaml").write_text(to_yaml(values))
    assert load_config(tmp_path / "run.yaml").to_yaml() == config.to_yaml()


@pytest.mark.parametrize("recipe", ["wan", "bagel"])
def test_overrides_that_changed_nothing_are_still_taken(recipe):
    defaults = ["dpo.beta=0.1", "data.loss_on=assistant", "model.backend=megatron", "model.add_tokens=null"]
    assert load_config(recipe, defaults).to_yaml() == load_config(recipe).to_yaml()


def test_a_program_may_still_give_read_and_assign_the_defaults():
    config = BagelConfig(train=TrainConfig(steps=3), dpo=DpoConfig())
    config.train.preview = []
    assert (config.train.steps, config.train.preview, config.dpo.beta) == (3, [], 0.1)
    assert "preview" not in config.train.model_copy(update={"preview": []}).model_dump()
    with pytest.raises(ConfigError, match="preview has no meaning for BAGEL"):
        config.train.preview = ["Hi"]
    with pytest.raises(ValidationError, match=r"train\.preview"):
        BagelConfig(train=TrainConfig(preview=["Hi"]))


def test_a_misspelling_is_not_corrected_to_a_key_that_the_task_lacks():
    with pytest.raises(ConfigError, match=r"Unknown key data\.loss_no\. Choose from") as refusal:
        override(BagelConfig(), {"data.loss_no": "all"})
    assert "loss_on" not in str(refusal.value)
