"""The commands of the pages that no package's tests run."""

import json
import re
import shutil
import sys
import tomllib
from pathlib import Path
from statistics import mean

import pytest

from bridge.models.language.tiny import tiny_files
from bridge.models.nemotron_omni.tiny import has_nemotron
from bridge.training.config import ParallelConfig
from bridge.training.recipes import load_config
from bridge.training.task import create_task
from harness.docs import ROOT, blocks, missing_lines, run_bridge, run_page, stand_in
from harness.runs import load_plainly

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUICKSTART_ROWS = "packages/bridge-training/src/bridge/models/language/quickstart.jsonl"
PAGES = sorted(path.relative_to(ROOT) for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """Works in a folder with the files that the pages speak of, where SmolLM2's name leads to a toy."""
    monkeypatch.chdir(shutil.copytree(tiny_files(), tmp_path / "work"))
    stand_in(SMOLLM, "model")
    shutil.copy(ROOT / QUICKSTART_ROWS, "chats.jsonl")


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """Works in a folder with only the files of a clone that the pages speak of."""
    monkeypatch.chdir(tmp_path)
    for name in ("packages", "examples"):
        Path(name).symlink_to(ROOT / name)


@pytest.mark.parametrize(
    ("shown", "is_printed"),
    [
        ("step 10/10  loss 2.3111  3,623 tokens/s", True),
        ("step 1/2  loss ...", True),
        ("...", True),
        ("step 10/10  loss 2.3111", False),
        ("step 10/10  reward ...", False),
    ],
)
def test_only_numbers_and_gaps_may_differ_from_what_is_printed(shown, is_printed):
    assert (missing_lines(shown, "Training\nstep 3/4 loss 1.5e-03 12 tokens/s\n") == []) == is_printed


def test_the_readme(toy, capfd):
    Path("held-out.jsonl").write_text('{"prompt": "Count 2 from 40.", "completion": "40 41"}')
    shorter = {
        "output=runs/mine": "output=runs/mine train.steps=2 train.batch_size=4",
        "verify run.yaml": "verify run.yaml --nproc 1",
        '"Hello"': "Hello --max-new-tokens 2",
    }
    assert run_page("README.md", shorter, skip=("python3", "BRIDGE="), capture=capfd) == 7
    load_plainly("my-model")


@pytest.mark.slow
@pytest.mark.hub
def test_the_quickstart_prints_what_the_readme_shows(clone, capfd):
    run_bridge("train", "quickstart")
    assert missing_lines(blocks("README.md", "text")[0], capfd.readouterr().out) == []


def test_fine_tuning_on_chats(toy, capfd):
    stand_in("HuggingFaceTB/SmolLM2-135M", "model")
    shorter = {
        "cp packages/": f"cp {ROOT}/packages/",
        "train.epochs=4": "train.steps=2",
        "output=runs/chat": "output=runs/chat train.steps=1",
        'Japan?"': 'Japan?" --max-new-tokens 2',
    }
    only_smollm = ("<|im_start|>system", "You are a helpful", "Ahoy")
    assert run_page("docs/data.md", shorter, capture=capfd, unlike=only_smollm) == 7


@pytest.mark.slow
@pytest.mark.hub
def test_smollm_learns_the_chats_as_the_guide_says(clone, capfd):
    run_page("docs/data.md", skip=("bridge train sft model.source=HuggingFaceTB/SmolLM2-135M ",), capture=capfd)


def test_the_data_reference(toy):
    Path("raw").mkdir()
    for name in ("raw/a.csv", "held-out.csv"):
        Path(name).write_text(f"ask,say\nWhere am I?,In {name}.\n")
    assert run_page("docs/data-reference.md", {"MODEL": "model train.steps=1"}) == 2


def test_lora_and_preferences(clone, capfd):
    assert run_page("docs/lora-and-dpo.md", capture=capfd) == 7
    load_plainly("merged")


def test_resuming_and_exporting(clone, capfd):
    shorter = {"train.steps=60 train.validate_every=20": "train.steps=4 train.validate_every=2"}
    assert run_page("docs/checkpoints.md", shorter, capture=capfd) == 5
    load_plainly("my-model")


def test_planning_for_a_cluster(toy, capfd):
    assert run_page("docs/clusters.md", capture=capfd) == 2


@pytest.mark.slow
def test_several_gpus(clone, capfd):
    assert run_page("docs/parallelism.md", capture=capfd) == 3


def test_inspection(clone, capfd):
    assert run_page("docs/inspection.md", capture=capfd) == 8


EXAMPLES = {"python examples/": f"{sys.executable} {ROOT}/examples/"}


def test_evaluation(toy, capfd):
    shortened = {"train.steps=40": "train.steps=2", "tokens=64": "tokens=3", "tokens 64": "tokens 3"}
    few_rows = {"tool_calls.py\n": "tool_calls.py\nsed -i 5,999d tools/*.jsonl\n"}
    only_smollm = ("tool_call: ", "better: ", "prompt ", "before ", "after ", "tool_call  ", "loss  ")
    assert run_page("docs/evaluation.md", EXAMPLES | shortened | few_rows, capture=capfd, unlike=only_smollm) == 7


@pytest.mark.slow
@pytest.mark.hub
def test_smollm_learns_to_call_tools_as_the_guide_says(clone):
    run_page("docs/evaluation.md", EXAMPLES)
    results = [json.loads(line) for line in Path("results.jsonl").read_text().splitlines()]
    before, after = (mean(result[key]["tool_call"] for result in results) for key in ("source_scores", "scores"))
    assert before < 0.1 < 0.7 < after


def test_rewards_and_a_teacher(toy, capfd):
    smaller = {
        "train grpo-tiny": "train grpo-tiny train.steps=1",
        "train.steps=30": "train.steps=1",
        "train.steps=20": "train.steps=1",
        "layers=20": "layers=2",
        "=packages/": f"={ROOT}/packages/",
    }
    assert run_page("docs/rewards.md", EXAMPLES | smaller, capture=capfd) == 6


def test_python(clone, capfd):
    assert run_page("docs/python.md", capture=capfd, unlike=("['4'",)) == 4


def test_configuration(toy):
    settings = "model.source=model train.steps=2 data.train=chats.jsonl output=run"
    assert run_page("docs/configuration.md", {"train.steps=500": settings}) == 3


# A toy for each row of the table of models: its recipe, and its type if it is not the recipe's own.
TABLE_ROWS = [
    ("sft-tiny", "llama"),
    ("sft-tiny", "mixtral"),
    ("sft-tiny", "gemma2"),
    ("omni-tiny", None),
    ("vlm-tiny", None),
    ("wan-tiny", None),
    ("flux-tiny", None),
    ("diffusion-tiny", None),
    ("bagel-tiny", None),
]


@pytest.mark.parametrize(("number", "recipe", "model"), [(n, *row) for n, row in enumerate(TABLE_ROWS)])
def test_the_table_of_models_is_true(toy_model, number, recipe, model):
    if recipe == "omni-tiny" and not has_nemotron():
        pytest.skip("this version of transformers lacks Nemotron Omni")
    section = (ROOT / "docs/models.md").read_text().split("\n## ")[1]
    rows = re.findall(r"(?m)^\| (.*)\|$", section)[1:]
    assert len(rows) == len(TABLE_ROWS)
    packed, layouts, objectives = [cell.strip() for cell in rows[number].split("|")[3:]]

    task = create_task(load_config(recipe, {"model.source": toy_model(model)} if model else {}))
    task.check_settings()
    kinds = ("tensor", "pipeline", "context", "expert")
    accepted = [kind for kind in kinds if task.layout_problem(ParallelConfig(**{kind: 2})) is None]
    assert layouts == (", ".join(accepted) or "none")
    assert (packed != "no") == task.summary().is_packed
    assert (objectives == "yes") == task.writes_text


def test_the_engines_readme_lists_its_extras():
    folder = ROOT / "packages/bridge-training"
    extras = tomllib.loads((folder / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.findall(r"(?m)^\| `(\S+)` \|", (folder / "README.md").read_text())) == extras.keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["training", "omni", "diffusion", "bagel", "inspect"])
def test_a_packages_readme(clone, name):
    assert run_page(f"packages/bridge-{name}/README.md", skip=("pip install",)) >= 1


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_lead_somewhere_on_github_too(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], anchor
