"""The commands of the pages that no package's tests run."""

import re
import shutil

import pytest

from bridge.models.language.tiny import tiny_files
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
    replace = {f"model.source={SMOLLM}": f"model.source={toy}", "verify run.yaml": "verify run.yaml --nproc 1"}
    assert run_page("README.md", replace | {'"Hello"': "Hello --max-new-tokens 2"}, skip=("python3", "BRIDGE=")) == 6
    load_plainly("my-model")


def test_data(toy, tmp_path):
    (tmp_path / "work/raw").mkdir()
    for name in ("raw/a.csv", "held-out.csv"):
        (tmp_path / "work" / name).write_text(f"ask,say\nWhere am I?,In {name}.\n")
    assert run_page("docs/data.md", {SMOLLM: "model", "MODEL": toy}) == 4


def test_lora_dpo_and_exports(toy):
    assert run_page("docs/lora-and-dpo.md", {"MODEL": toy}) == 4
    replace = {"MODEL": toy, " model/": " exported/", '"Hello"': "Hello --max-new-tokens 2"}
    assert run_page("docs/checkpoints.md", replace) == 4
    load_plainly("merged")


def test_inspection(toy):
    assert run_page("docs/inspection.md") == 6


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
