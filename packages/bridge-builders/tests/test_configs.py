import dataclasses

import pytest

from bridge.builders.configs import (
    DataParams,
    DatasetParams,
    OumiConfigError,
    PeftSaveMode,
    ShardingStrategy,
    TrainerType,
    TrainingConfig,
    TrainingParams,
)

TEXT = """
model: {model_name: some/model, model_kwargs: {rms_norm_eps: 1e-5}}
data:
  train:
    datasets:
      - &first {dataset_name: a, dataset_kwargs: {limit: 3}}
      - *first
training:
  trainer_type: TRL_DPO
  learning_rate: 2e-5
  eval_strategy: no
  run_name: 2024
  output_dir: out/${name}
  dataloader_num_workers: auto
  trainer_kwargs: {beta: 1e-1}
peft: {peft_save_mode: MERGED}
fsdp: {sharding_strategy: HYBRID_SHARD}
deepspeed: {enable_deepspeed: true, zero_stage: ZERO_3, offload_optimizer: {device: cpu}}
"""


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "train.yaml").write_text(TEXT)
    return path


def test_yaml_is_read_as_oumi_reads_it(file, tmp_path):
    config = TrainingConfig.from_yaml(file)
    training = config.training
    assert training.trainer_type is TrainerType.TRL_DPO
    assert (training.learning_rate, training.eval_strategy, training.run_name) == (2e-5, "no", "2024")
    assert (training.output_dir, training.trainer_kwargs) == ("out/${name}", {"beta": 0.1})
    assert config.model.model_kwargs == {"rms_norm_eps": 1e-5}
    assert config.peft.peft_save_mode is PeftSaveMode.MERGED
    assert config.fsdp.sharding_strategy is ShardingStrategy.HYBRID_SHARD
    assert config.deepspeed.offload_optimizer == {"device": "cpu"}
    config.to_yaml(tmp_path / "again.yaml")
    assert TrainingConfig.from_yaml(tmp_path / "again.yaml") == config == TrainingConfig.from_str(TEXT)
    assert dataclasses.replace(training, trainer_type="trl_sft").trainer_type is TrainerType.TRL_SFT


def test_overrides_win(file):
    overrides = [
        "training.max_steps=5",
        "training.output_dir=007",
        "training.dataloader_num_workers=2",
        "training.trainer_kwargs.max_length=64",
        "data.train.datasets.0.dataset_kwargs.limit=9",
        "data.train.datasets[1].split=test[:5]",
        "data.validation.datasets.0.dataset_name=b",
        "peft.lora_target_modules=[q_proj, v_proj]",
        "model.model_max_length=null",
    ]
    config = TrainingConfig.from_yaml_and_arg_list(file, overrides)
    training, (first, second) = config.training, config.data.train.datasets
    assert (training.max_steps, training.output_dir, training.dataloader_num_workers) == (5, "007", 2)
    assert training.trainer_kwargs == {"beta": 0.1, "max_length": 64}
    assert (first.dataset_kwargs, first.split) == ({"limit": 9}, "train")
    assert (second.dataset_kwargs, second.split) == ({"limit": 3}, "test[:5]")
    assert config.data.validation.datasets == [DatasetParams("b")]
    assert config.peft.lora_target_modules == ["q_proj", "v_proj"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("training.lerning_rate=1", "Unknown key training.lerning_rate. Did you mean training.learning_rate?"),
        ("data.train.datasets.0.sample_cont=1", "Did you mean data.train.datasets.0.sample_count?"),
        ("modle.model_name=x", "Unknown key modle"),
        ("training.max_steps=many", "training.max_steps: should be a valid integer"),
        ("training.num_train_epochs=few", "training.num_train_epochs: should be"),
        ("training.trainer_type=SFT", "training.trainer_type: should be"),
        ("training=3", "training: should be a mapping"),
        ("training.max_steps", "Expected key=value"),
        ("data.train.datasets.5.split=x", "has 2 entries"),
        ("data.train.datasets=[]", "data.train.datasets is empty"),
        ("data.train.datasets.0.dataset_path=/no/such.jsonl", "does not exist"),
        ("data.train.datasets.0.dataset_kwargs.split=x", "dataset_kwargs holds split"),
        ("data.train.datasets.0.mixture_proportion=0.5", "or none"),
        ("data.train.datasets=[{dataset_name: a, mixture_proportion: 0.5}]", "add up to 0.5"),
        ("data.train.datasets.0.mixture_proportion=1.5", "from 0 to 1"),
        ("data.validation.collator_name=text_with_padding", "data.train has none"),
        ("data={train: {datasets: [{dataset_name: a}], collator_name: a}, test: {collator_name: b}}", "train has a"),
        ("data.train.train_target=final_assistant_turn", "train_target needs"),
        ("training.gradient_accumulation_steps=0", "at least 1"),
        ("training.max_grad_norm=-1", "at least 0"),
        ("training.num_train_epochs=0", "Neither"),
        ("training={warmup_steps: 1, warmup_ratio: 0.1}", "not both"),
        ("model.model_max_length=0", "at least 1"),
        ("model.torch_dtype_str=int4", "no dtype"),
        ("model.model_name=", "model_name is not set"),
        ("model.compile=true", "training.compile"),
        ("fsdp.enable_fsdp=true", "not both"),
        ("training.mixed_precision_dtype=BF16", "float32"),
    ],
)
def test_mistakes_are_named(file, override, message):
    with pytest.raises(OumiConfigError) as caught:
        TrainingConfig.from_yaml_and_arg_list(file, [override]).finalize_and_validate()
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"), [("a: [", "line 1"), ("[1]", "Expected sections"), ("a: 1\na: 2", "twice")]
)
def test_broken_yaml(text, message):
    with pytest.raises(OumiConfigError, match=message):
        TrainingConfig.from_str(text)


def test_a_missing_file_and_later_assignments(tmp_path):
    with pytest.raises(OumiConfigError, match="cannot be read"):
        TrainingConfig.from_yaml(tmp_path / "none.yaml")
    config = TrainingConfig(DataParams(), training=TrainingParams())
    config.data.train.datasets.append(DatasetParams("a"))
    config.model.model_name, config.training.gradient_accumulation_steps = "m", 0
    with pytest.raises(OumiConfigError, match="gradient_accumulation_steps"):
        config.finalize_and_validate()
