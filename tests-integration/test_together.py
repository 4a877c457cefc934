import torch

from bridge.models.nemotron_omni.tiny import has_nemotron
from bridge.training.overrides import override
from bridge.training.recipes import load_config
from harness.inspection import features, inspected, read_statistics
from harness.runs import assert_same_run, column, read_metrics
from harness.together import train_in_turn, write_oumi_config


def test_every_package_trains_in_turn_on_one_runtime_and_leaves_nothing_behind(workers, tmp_path):
    ranks = torch.cuda.device_count() or 2
    recipes = [
        "sft-tiny",
        "omni-tiny" if has_nemotron() else "vlm-tiny",
        "bagel-tiny",
        "wan-tiny",
        write_oumi_config(tmp_path),
    ]
    watching = inspected(features(tensors=["activation", "wgrad"], stats=["l2_norm"]))

    def config(recipe, name):
        changes = watching | {"output": tmp_path / name, "train.steps": 2, "logging.tensorboard": False}
        return override(load_config(recipe, {}, ranks), changes | {"model": {"precision": "fp32", "compile": False}})

    # There and back, so that each model follows another one the second time.
    first, second = ([config(recipe, f"{way}-{n}") for n, recipe in enumerate(recipes)] for way in ("there", "back"))
    for before, *after in workers.run(ranks, train_in_turn, first + second[::-1]):
        assert after == [before] * 10

    layers = []
    for one, other in zip(first, second, strict=True):
        steps, again = read_metrics(one.output), read_metrics(other.output)
        assert_same_run(again, steps)
        assert torch.cuda.is_available() or column(again) == column(steps)
        statistics, repeated = read_statistics(one.output), read_statistics(other.output)
        assert {step: set(seen) for step, seen in statistics.items()} == {s: set(seen) for s, seen in repeated.items()}
        assert any(roles.get("wgrad", {}).get("l2_norm") for roles in statistics[2].values())
        layers.append(frozenset(statistics[2]))
    assert len(set(layers[:4])) == 4
