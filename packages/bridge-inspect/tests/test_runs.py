import json
from pathlib import Path

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bridge.errors import ConfigError
from bridge.training.callbacks import Callback
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.overrides import override
from harness.inspection import features, inspected, read_statistics

FC1 = "model.module.decoder.layers.2.mlp.linear_fc1"
ONE_LAYER = {"exact_layer_names": [FC1]}


def test_the_default_reaches_every_logger_and_two_runs_keep_apart(configure, run):
    logged = {"logging": {"tensorboard": True, "wandb_project": "tests"}, "train.steps": 26, "train.batch_size": 1}
    run(config := configure(inspected() | logged))
    statistics = read_statistics(config.output)
    values = [layers[FC1]["wgrad"]["l2_norm"] for layers in statistics.values()]
    assert list(statistics) == [1, 25]
    events = EventAccumulator(f"{config.output}/tensorboard").Reload().Scalars(f"{FC1}_wgrad_l2_norm")
    assert [(event.step, event.value) for event in events] == [
        (1, pytest.approx(values[0])),
        (25, pytest.approx(values[1])),
    ]
    (log,) = Path(config.output).glob("wandb/offline-run-*/*.wandb")
    assert all(json.dumps(value).encode() in log.read_bytes() for value in values)

    files = {path: path.read_bytes() for path in Path(config.output, "inspect").rglob("*.*")}
    run(configure(inspected()))
    assert len(files) == 3
    assert files == {path: path.read_bytes() for path in files}


def test_statistics_survive_a_resume(configure, run):
    config = configure(inspected(features(ONE_LAYER)) | {"train.steps": 4, "checkpoint.every": 2})
    run(config)
    whole, folder = (Path(config.output) / "inspect/statistics.jsonl").read_text(), RunFolder(config.output)
    folder.checkpoint(4).rename(folder.unfinished(4))
    run(config)
    assert (folder.inspection / "statistics.jsonl").read_text() == whole


def test_steps_that_log_nothing_have_no_hooks(configure, run):
    class Hooks(Callback):
        def __init__(self):
            self.counts = []

        def on_step_end(self, state):
            self.counts.append(sum(len(module._forward_hooks) for module in state.model[0].modules()))

    run(configure(inspected(features(ONE_LAYER, freq=3))), callbacks=[hooks := Hooks()])
    assert hooks.counts == [0, 1, 0]


@pytest.mark.parametrize(
    ("options", "steps"),
    [({"freq": 2}, [2, 4]), ({"start_step": 2, "end_step": 4}, [2, 3, 4]), ({"start_end_list": [[2, 4]]}, [2, 3])],
)
def test_frequencies_and_windows(configure, run, tmp_path, options, steps):
    (tmp_path / "features.yaml").write_text(yaml.safe_dump(features(ONE_LAYER, **options)))
    run(config := configure(inspected(tmp_path / "features.yaml") | {"train.steps": 5, "train.batch_size": 1}))
    assert list(read_statistics(config.output)) == steps


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (
            {"layer_name_regex_pattern": r"[24]\.mlp.linear_fc[12]$"},
            ["2.mlp.linear_fc1", "2.mlp.linear_fc2", "4.mlp.linear_fc1", "4.mlp.linear_fc2"],
        ),
        (
            {"layer_numbers": [1, "4-5"], "layer_types": ["qkv", "fc2"]},
            ["1.self_attention.linear_qkv", "4.mlp.linear_fc2", "5.self_attention.linear_qkv"],
        ),
        ({"layer_numbers": 6}, ["6.pre_mlp_layernorm", "6.mlp.linear_fc1", "6.mlp.linear_fc2"]),
    ],
)
def test_selectors(configure, run, layers, expected):
    run(config := configure(inspected(features(layers)) | {"train.steps": 1}))
    assert [name.partition("layers.")[2] for name in read_statistics(config.output)[1]] == expected


def with_feature(name, namespace="transformer_engine"):
    return {"watch": {"enabled": True, "layers": ONE_LAYER, namespace: {name: {"enabled": True}}}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("absent.yaml", r"absent\.yaml cannot be read"),
        (features({"layer_types": ["fc3"]}), "match nothing"),
        (features({"exact_layer_names": [FC1, FC1 + "x"]}), f"Did you mean {FC1}"),
        (features({"layer_type": ["fc1"]}), "Did you mean layer_types"),
        (features({"layer_name_regex_pattern": "("}), "regular expression"),
        (features(stats=["l2norm"]), "l2norm is no statistic. Did you mean l2_norm"),
        (features(tensors=["weights"]), "'activation', 'weight'"),
        (features(stats=["update_ratio"]), "statistic of weight"),
        (features(freq=0), "freq"),
        (features(enabled=False), "enables no feature"),
        (with_feature("LogFp8TensorStats"), "LogFp8TensorStats needs Transformer Engine"),
        (with_feature("Unheard", "base"), "Unheard"),
    ],
    ids=range(12),
)
def test_mistakes_are_errors_before_step_1_and_leave_nothing_running(configure, run, config, message):
    with pytest.raises(ConfigError, match=message):
        run(failed := configure(inspected(config)))
    assert not RunFolder(failed.output).metrics.exists()


PLUG_IN = """
from nvdlfw_inspect.registry import Registry

@Registry.register_feature(namespace="base")
class Shapes:
    def inspect_tensor(self, config, layer_name, tensor, tensor_name, iteration):
        print("seen", iteration, tensor_name, tensor.shape[-1])
"""


def test_a_users_feature_runs_only_when_allowed(configure, run, tmp_path, capsys):
    (tmp_path / "shapes.py").write_text(PLUG_IN)
    config = configure(inspected(with_feature("Shapes", "base")) | {"tensor_inspect.feature_dirs": [tmp_path]})
    with pytest.raises(ValueError, match="allow_custom_feature_dirs"):
        run(config)
    run(override(config, {"tensor_inspect.allow_custom_feature_dirs": True}))
    assert "seen 2 output 192" in capsys.readouterr().out


def test_two_runs_cannot_share_a_log_dir(configure, run, tmp_path):
    settings = inspected() | {"tensor_inspect.log_dir": tmp_path / "logs", "train.steps": 1}
    run(configure(settings))
    with pytest.raises(ConfigError, match="another run's statistics"):
        run(configure(settings))
    assert list(read_statistics(tmp_path)) == [1]


def test_a_role_that_the_layers_never_have_is_noted_once(configure, run, capsys):
    run(configure(inspected(features({"layer_types": "q_layernorm"}, tensors=["output"], end_step=None)), "qwen3"))
    assert capsys.readouterr().out.count("nothing to log for the output") == 1


def test_without_the_package_the_install_command_is_given(configure, run, uninstall):
    uninstall("bridge-inspect")
    with pytest.raises(ConfigError, match="pip install packages/bridge-inspect"):
        run(configure(inspected()))
