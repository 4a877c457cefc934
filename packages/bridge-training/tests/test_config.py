from operator import attrgetter

import pytest
import torch
import transformers

from bridge.errors import ConfigError
from bridge.training.config import ConfigContainer, OptimizerConfig
from bridge.training.recipes import load_config, summaries
from bridge.training.schedule import learning_rate
from harness.data import open_dataset
from harness.templates import FAULTS


def test_overrides_take_the_type_of_their_key():
    arguments = [
        "output=007",
        "optimizer.lr=2e-5",
        "optimizer.betas=[0.8, 0.9]",
        "model.compile=false",
        "train.steps=3",
    ]
    arguments += ["data.columns.prompt=no", "checkpoint.keep=null", "data.template_options.enable_thinking=false"]
    config = load_config("sft", [*arguments, "data.train=[{path: a, weight: 2}, {path: b, weight: 1}]"])
    assert (config.output, config.data.columns.prompt) == ("007", "no")
    assert (config.optimizer.lr, config.optimizer.betas, config.model.compile) == (2e-5, (0.8, 0.9), False)
    assert (config.train.steps, config.train.epochs, config.checkpoint.keep) == (3, None, None)
    assert config.data.template_options == {"enable_thinking": False}
    assert config.data.train[0].weight == 2


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.stpes=3", r"Unknown key train\.stpes\. Did you mean train\.steps\?"),
        ("lr=1", r"Did you mean optimizer\.lr\?"),
        ("optimiser.clips=1", r"Did you mean optimizer\.clip\?"),
        ("train.steps", "Expected key=value"),
        ("train=3", "is a section"),
        ("train.steps=0", r"train\.steps: should be greater than 0"),
        ("optimizer.lr=nan", r"optimizer\.lr: should be a finite number"),
        ("optimizer.schedule=cos", "'constant', 'linear', 'cosine', 'cosine_restarts' or 'wsd'"),
        ("lora.alpha=4", "set lora.rank"),
        ("model.fp8=mxfp8", "needs model.backend=te"),
        ("data.train=[{path: a, wieght: 2}]", "an entry takes path, weight, .*, not wieght"),
        ("data.train=[a, {path: b, weight: 2}]", "every source a weight"),
        ("data.train=[a", "not a YAML list"),
        ("train.colour=1", r"Unknown key train\.colour\. Choose from: train\.batch_size"),
        ("optimizer.momentum=1", "Choose from"),
        ("lora.rnak=1", r"Did you mean lora\.rank"),
        ("train.epochs=1e308", r"train\.epochs: should be less than"),
        ("train.steps=1.5e0", r"train\.steps: should be a valid integer"),
        ("lora.rank=1000000000", r"lora\.rank: should be less than"),
        ("parallel.tensor=1000000000", r"parallel\.tensor: should be less than"),
        ("output=" + "a" * 300, "output: has a name longer than the 255 bytes"),
        ("data.train=" + "a/" * 3000, r"data\.train: is longer than"),
    ],
)
def test_a_mistake_names_its_key(argument, message):
    with pytest.raises(ConfigError, match=message):
        load_config("sft", [argument])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  stpes: 3\n", r"run\.yaml: Unknown key train\.stpes\. Did you mean train\.steps"),
        ("train:\n  steps: 3\n  steps: 4\n", "line 3: the key steps appears twice"),
        ("train:\n\tsteps: 3\n", "line 2.*not tabs"),
        ("train:\n  steps:\xa03\n  seed: 1\n", "no-break space"),
        ("train: {steps: 3, epochs: 1}", "not both"),
        ("output: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("", "should hold sections"),
        ("train.steps: 3\ntrain: {steps: 4}", r"the key train\.steps appears twice"),
        ("a: &a {seed: 1}\ntrain: {<<: *a, steps: 3, steps: 4}", "line 2: the key steps appears twice"),
        ("train.stpes: 3", r"Did you mean train\.steps"),
        ("optimizer: {lr: on}", r"optimizer\.lr: should be a valid number"),
        ("lora: {rank: true}", r"lora\.rank: should be a valid integer"),
    ],
)
def test_a_mistake_in_a_file_names_its_place(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_config(tmp_path / "run.yaml")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("y-octal", {"train": {"steps": 100, "seed": 10}}),
        ("y-None", {}),
        ("y-emptysec", {"model": {"source": "m"}}),
        ("y-dotted", {"train": {"steps": 5}}),
        ("y-num", {"output": "2024"}),
        ("y-date", {"output": "2024-05-01"}),
    ],
)
def test_files_that_were_once_misread(name, values):
    assert load_config(FAULTS / f"yaml/{name}.yaml") == ConfigContainer(**values)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("y-bool", r"train\.batch_size: should be a valid integer"),
        ("y-rec", "refers to itself"),
        ("alias", "aliases add"),
    ],
)
def test_files_that_are_refused(name, message):
    with pytest.raises(ConfigError, match=message):
        load_config(FAULTS / f"yaml/{name}.yaml")


@pytest.mark.parametrize(
    ("key", "word", "value"),
    [
        ("train.steps", "1e4", 10_000),
        ("train.steps", "1_000", 1000),
        ("optimizer.lr", "2e-5", 2e-5),
        ("optimizer.schedule", "Cosine", "cosine"),
        ("output", "1.10", "1.10"),
        ("output", "12:30", "12:30"),
        ("data.columns.prompt", "no", "no"),
        ("data.pack", "no", False),
        ("data.train", "[007, 010]", ["007", "010"]),
        ("data.template_options", "{a: no, b: 010, c: 'no', on: 1e3}", {"a": False, "b": 10, "c": "no", "on": 1e3}),
    ],
)
def test_a_word_means_the_same_in_a_file_and_on_the_command_line(tmp_path, key, word, value):
    (tmp_path / "run.yaml").write_text(f"{key}: {word}")
    for config in (load_config(tmp_path / "run.yaml"), load_config("sft", [f"{key}={word}"])):
        assert attrgetter(key)(config) == value


def test_anchors_and_merges(tmp_path):
    (tmp_path / "run.yaml").write_text("data.train: [&a {path: a, weight: 2}, {<<: *a, path: b}]")
    assert [(source.path, source.weight) for source in load_config(tmp_path / "run.yaml").data.train] == [
        ("a", 2),
        ("b", 2),
    ]


def test_text_that_looks_like_another_type_reads_back(tmp_path):
    words = ["None", "null", "no", "1e3", "2e-5", "0o17", "089", "0x1F", "1_0", "+.5", "2024-05-01", "=", "<<"]
    config = ConfigContainer(train={"preview": words}, data={"template_options": {word: word for word in words}})
    (tmp_path / "run.yaml").write_text(config.to_yaml())
    assert load_config(tmp_path / "run.yaml") == config


def test_a_tilde_that_names_no_user_is_part_of_the_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "~x.yaml").write_text("data.train: ~x.jsonl")
    (tmp_path / "~x.jsonl").write_text('{"text": "a"}')
    assert len(open_dataset(load_config("~x.yaml").data.train).train) == 1


@pytest.mark.parametrize("recipe", summaries())
def test_a_printed_recipe_reads_back(tmp_path, recipe):
    (tmp_path / "run.yaml").write_text(load_config(recipe).to_yaml())
    assert load_config(tmp_path / "run.yaml") == load_config(recipe)


def test_a_users_recipe_by_import_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "from bridge.training.config import ConfigContainer\ndef mine(): return ConfigContainer(output='mine')"
    (tmp_path / "my_recipes.py").write_text(source)
    assert load_config("my_recipes:mine") == ConfigContainer(output="mine")
    assert load_config("my_recipes.mine") == load_config("my_recipes.py:mine") == ConfigContainer(output="mine")
    with pytest.raises(ConfigError, match=r"my_recipes:yours is no file.*cannot be imported"):
        load_config("my_recipes:yours")
    with pytest.raises(ConfigError, match="Did you mean sft-tiny"):
        load_config("sft_tiny")


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_decay_matches_transformers(schedule):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    factor = transformers.get_scheduler(schedule, optimizer, 0, 10).lr_lambdas[0]
    rates = [learning_rate(OptimizerConfig(lr=1, schedule=schedule), step, 10) for step in range(1, 11)]
    assert rates == pytest.approx([factor(step) for step in range(10)])


def test_warm_up_stay_and_decay():
    config = OptimizerConfig(lr=8, min_lr=4, schedule="wsd", warmup_steps=2, decay_share=0.4)
    assert [learning_rate(config, step, 10) for step in range(1, 11)] == [4, 8, 8, 8, 8, 8, 8, 7, 6, 5]
