"""The commands of the pages that no package's tests run."""

import json
import re
import shutil
import sys
from pathlib import Path
from statistics import mean

import pytest

from bridge.models.language.tiny import more_tiny_files, tiny_files
from harness.docs import ROOT, run_bridge, run_page
from harness.runs import load_plainly

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGES = sorted(path.relative_to(ROOT) for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """Works in a folder with the files that the pages speak of. Gives what stands in for a model's name."""
    monkeypatch.chdir(shutil.copytree(tiny_files(), tmp_path / "work"))
    return "model train.steps=2"


def test_the_readme(toy, tmp_path):
    (tmp_path / "work/runs").mkdir()
    Path("held-out.jsonl").write_text('{"prompt": "Count 2 from 40.", "completion": "40 41"}')
    replace = {f"model.source={SMOLLM}": f"model.source={toy}", "verify run.yaml": "verify run.yaml --nproc 1"}
    assert run_page("README.md", replace | {'"Hello"': "Hello --max-new-tokens 2"}, skip=("python3", "BRIDGE=")) == 7
    load_plainly("my-model")


def test_data(toy, tmp_path):
    (tmp_path / "work/raw").mkdir()
    for name in ("raw/a.csv", "held-out.csv"):
        (tmp_path / "work" / name).write_text(f"ask,say\nWhere am I?,In {name}.\n")
    assert run_page("docs/data.md", {SMOLLM: "model", "MODEL": toy}) == 4


def test_lora_dpo_and_exports(toy):
    shutil.copy(more_tiny_files() / "labelled.jsonl", ".")
    assert run_page("docs/lora-and-dpo.md", {"MODEL": toy}) == 5
    replace = {"MODEL": toy, " model/": " exported/", '"Hello"': "Hello --max-new-tokens 2"}
    assert run_page("docs/checkpoints.md", replace) == 4
    load_plainly("merged")


def test_inspection(toy):
    assert run_page("docs/inspection.md") == 6


EXAMPLES = {"python examples/": f"{sys.executable} {ROOT}/examples/"}


def test_evaluation(toy):
    shortened = {"train.steps=40": "train.steps=2", "tokens=64": "tokens=3", "tokens 64": "tokens 3"}
    few_rows = {"tool_calls.py\n": "tool_calls.py\nsed -i 5,999d tools/*.jsonl\n"}
    assert run_page("docs/evaluation.md", {SMOLLM: "model"} | EXAMPLES | shortened | few_rows) == 7


@pytest.mark.slow
@pytest.mark.hub
def test_smollm_learns_to_call_tools_as_the_guide_says(toy):
    run_page("docs/evaluation.md", EXAMPLES)
    results = [json.loads(line) for line in Path("results.jsonl").read_text().splitlines()]
    before, after = (mean(result[key]["tool_call"] for result in results) for key in ("source_scores", "scores"))
    assert before < 0.1 < 0.7 < after


def test_rewards_and_a_teacher(toy):
    smaller = {
        SMOLLM: "model",
        "train.steps=30": "train.steps=1",
        "train.steps=20": "train.steps=1",
        "layers=20": "layers=2",
        "=packages/": f"={ROOT}/packages/",
    }
    assert run_page("docs/rewards.md", EXAMPLES | smaller) == 5


def test_python(toy):
    assert run_page("docs/python.md") == 4


def test_configuration_and_layouts(toy):
    settings = f"model.source={toy} data.train=chats.jsonl output=run"
    assert run_page("docs/configuration.md", {"train.steps=500": settings}) == 3
    run_bridge("recipes", "sft", *settings.split(), ">", "run.yaml")
    # Eight processes would take minutes to start here, so that layout is planned rather than trained.
    planned = {"bridge train run.yaml parallel": "bridge check run.yaml parallel", "--layers 4": "--layers 2 --nproc 1"}
    assert run_page("docs/parallelism.md", planned) == 2


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], anchor
