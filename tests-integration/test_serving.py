"""The serving guide, with the real llama.cpp and lm-eval. Neither is among the project's dependencies."""

import os
import shutil
from pathlib import Path

import pytest

from harness.docs import blocks, run_page

PAGE = "docs/serving.md"


@pytest.mark.slow
@pytest.mark.hub
def test_the_quickstart_answers_in_llama_cpp_and_is_scored_by_lm_eval(tmp_path, monkeypatch, capfd):
    if not (shutil.which("llama-cli") and shutil.which("lm-eval") and os.environ.get("LLAMA_CPP")):
        pytest.skip("needs llama-cli and lm-eval on PATH, and llama.cpp's repository in $LLAMA_CPP")
    (tmp_path / "llama.cpp").symlink_to(Path(os.environ["LLAMA_CPP"]).absolute())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    Path("tasks").mkdir()
    Path("tasks/capitals.yaml").write_text(blocks(PAGE, "yaml")[0])
    Path("capitals.jsonl").write_text(blocks(PAGE, "json")[0])

    # Training would print the same reply among its previews.
    replace = {"train quickstart": "train quickstart train.preview=[]", "--single-turn": "--single-turn --threads 1"}
    assert run_page(PAGE, replace, skip=("git", "python -m pip", "ollama", "vllm")) == 5
    printed = capfd.readouterr().out
    reply, *_, scores = blocks(PAGE, "text")
    assert reply.strip() in printed
    assert scores in printed
