import json
import subprocess
import sys

import pytest

from bridge.errors import UserError
from bridge.models.language.tiny import write_rows
from harness.docs import run_bridge


def test_help_imports_nothing_heavy():
    script = "import sys, bridge.training.cli; print({'torch', 'transformers', 'megatron', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_from_a_printed_recipe_to_a_taught_reply(bridge, tmp_path):
    assert "pretrain-tiny" in bridge("recipes")[1]
    (tmp_path / "run.yaml").write_text(bridge("recipes", "sft-tiny")[1])
    write_rows(tmp_path / "a.jsonl", [{"ask": "Who?", "say": "[b]Me[/b]"}])
    assert bridge("prepare", "a.jsonl", "shards", "data.columns.prompt=ask", "data.columns.response=say")[0] == 0

    status, out, err = bridge(
        "train",
        "run.yaml",
        "data.train=shards",
        "train.steps=40",
        "train.batch_size=1",
        "train.preview=['Who?']",
        "output=run",
    )
    assert (status, err) == (0, "")
    assert "After:  [b]Me[/b]\n" in out
    assert "Before: [b]" not in out
    assert bridge("export", "run", "model") == (0, "Exported step 40 to model\n", "")
    for source in ("run", "model"):
        assert bridge("generate", source, "--prompt", "Who?") == (0, "[b]Me[/b]\n", "")
    assert "already exists" in bridge("export", "run", "model")[2]
    assert "needs a LoRA run" in bridge("export", "run", "adapter", "--adapter")[2]


@pytest.mark.parametrize("recipe", ["pretrain-tiny", "dpo-tiny"])
def test_tiny_recipes_learn(bridge, tmp_path, recipe):
    assert bridge("train", recipe)[0] == 0
    first, *_, last = map(json.loads, (tmp_path / "runs" / recipe / "metrics.jsonl").read_text().splitlines())
    assert last["loss"] < 0.8 * first["loss"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train sft", "output is not set"),
        ("train sft output=run", "model.source is not set"),
        ("train sft output=run model.source=./absent", "neither a folder nor a Hub name"),
        ("train sft-tiny data.train=absent.jsonl", "absent.jsonl matches no file"),
        ("train sft-tiny data.train=null", "data.train is not set"),
        ("train sft-tiny parallel.tensor=3 --nproc 3", "Layouts that can"),
        ("train sft-tiny output=/dev/null/run", "Cannot write"),
        ("train absent.yaml", "cannot be read"),
        ("export . out", "is not a run folder"),
        ("prepare a.jsonl out train.steps=1", "no effect on shards"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(bridge, tmp_path, arguments, message):
    status, _, err = bridge(*arguments.split())
    assert (status, err.count("Error: ")) == (2, 1)
    assert message in err
    assert list(tmp_path.iterdir()) == []


def test_check_shows_the_data_without_weights(bridge, tmp_path, toy_model):
    (model := tmp_path / "model").mkdir()
    for file in [*toy_model().glob("*.json"), *toy_model().glob("*.jinja")]:
        (model / file.name).write_bytes(file.read_bytes())
    rows = [{"prompt": "[red]a\x1b[2J", "completion": "bc"}, {"prompt": "a", "completion": "b" * 100}, {"prompt": "a"}]
    arguments = (
        "check",
        "sft",
        "model.source=model",
        f"data.train={write_rows(tmp_path / 'a.jsonl', rows)}",
        "data.max_length=64",
    )

    status, out, err = bridge(*arguments)
    assert status == 2
    assert "Training would stop here" in err
    assert "3 rows read, 2 refused" in out
    assert "line 2: has 122 tokens" in out
    assert "<|im_start|>user\n[red]a\\x1b[2J<|im_end|>\n<|im_start|>assistant\n⟦bc<|im_end|>⟧\n" in out

    status, out, _ = bridge(*arguments, "data.max_bad_rows=2", "--json")
    report = json.loads(out)
    (source,) = report["data"]["sources"]
    assert (status, source["tokens"], source["label_tokens"], source["overlong_tokens"]) == (0, 33, 3, 58)
    assert report["data"]["length_histogram"] == {"64": 1}
    assert report["memory"]["weights"] == report["memory"]["gradients"] / (2 if report["precision"] == "bf16" else 1)


def test_check_plans_for_a_layout(bridge):
    def memory(*arguments):
        return json.loads(bridge("check", "sft-tiny", "model.precision=fp32", "--json", *arguments)[1])["memory"]

    alone = memory()
    assert alone["weights"] == 4 * 113_088
    assert memory("--nproc", 4)["optimizer"] == alone["optimizer"] / 4
    assert memory("parallel.tensor=2")["weights"] == alone["weights"] / 2


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("prepare clips out", "fox.mp4 has a caption"),
        ("prepare clips out model.vae=x", "--recipe NAME"),
        ("prepare clips out model.source=./typo/x/y", "neither a folder nor a Hub name"),
        ("generate ./typo/x/y --prompt a --out a.png", "neither a folder nor a Hub name"),
        ("generate MODEL --prompt a --out a.png", "--out is of no use to a language model"),
        ("generate MODEL --prompt a steps=3", "takes no option steps"),
    ],
)
def test_a_command_for_another_kind_of_model_names_the_real_cause(command, message, toy_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clips").mkdir()
    for name in ("fox.mp4", "fox.txt"):
        (tmp_path / "clips" / name).write_text("a fox")
    with pytest.raises(UserError, match=message):
        run_bridge(*command.replace("MODEL", str(toy_model())).split())
    assert not (tmp_path / "out").exists()
