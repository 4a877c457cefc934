import json

from bridge.models.language.tiny import tiny_files, write_model
from bridge.training.check import check
from bridge.training.recipes import load_config, summaries
from bridge.training.task import create_task
from bridge.training.verify import verify
from harness.docs import ROOT, blocks, run_page
from release.packages import uv

EXAMPLE = ROOT / "examples/bridge-example"


def test_the_manual_shows_the_example_as_it_is():
    files = "".join(path.read_text() for path in [EXAMPLE / "pyproject.toml", *sorted(EXAMPLE.rglob("*.py"))])
    shown = blocks("docs/extending.md", "python") + blocks("docs/extending.md", "toml")
    assert len(shown) == 8
    assert all(block in files for block in shown)


def test_an_installed_package_adds_a_family_a_task_and_their_recipes(tmp_path, monkeypatch, capfd):
    model = write_model(tmp_path / "model", "phi3", sliding_window=20)
    assert create_task(load_config("sft", {"model.source": model})).source.family is None
    uv("pip", "install", "--offline", "--no-deps", "--target", tmp_path / "site", EXAMPLE, cwd=tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.chdir(tmp_path)

    assert summaries()["phi3-lora"] == "Fine-tune Phi-3 on chats with LoRA."
    data = f"model.source={model} data.train={tiny_files() / 'chats.jsonl'} train.steps=1"
    excerpts = ("class WordScores", "    def ")
    toys = {"data.train=chats.jsonl": data, "--layers 2": "--nproc 1", "=examples/": f"={ROOT}/examples/"}
    run_page("docs/extending.md", toys, skip=("uv pip", *excerpts), capture=capfd)
    identity = json.loads((tmp_path / "runs/phi3/checkpoints/step-1/state.json").read_text())["identity"]
    assert (identity["model.backend"], identity["lora.rank"]) == ("megatron", 16)

    reviews = load_config("sentiment", {"data.train": EXAMPLE / "reviews.jsonl"})
    assert check(reviews).data.steps_per_epoch == 2
    measured = [equality for equality in verify(reviews, ranks=1) if equality.loss_difference is not None]
    assert [equality.holds for equality in measured] == [True] * 5
