"""Replies from the live weights of a run, against transformers' own, one prompt at a time."""

import pytest
import torch
from transformers import AutoTokenizer

from bridge.models.language.tiny import write_rows
from bridge.nn.drawing import draw_tokens
from bridge.training.export import export
from bridge.training.overrides import override
from harness.marks import slow
from harness.replies import plain_replies, read_baseline, read_samples
from harness.runs import load_plainly

QUESTIONS = [
    "Hi.",
    "Count 12 from 3, slowly, and then do it all once more.",
    "Count 2 from 7.",
    "Why?",
    "Name a sea.",
    "A",
]


@pytest.fixture
def replying(configure, tmp_path):
    """A run that has learnt to stop after a few tokens, so that its replies end at different times."""
    rows = [{"prompt": question, "completion": "ab" * (number % 4) + "c"} for number, question in enumerate(QUESTIONS)]
    write_rows(tmp_path / "rows.jsonl", rows)
    settings = {
        "data.train": tmp_path / "rows.jsonl",
        "data.validation": tmp_path / "rows.jsonl",
        "eval": {"metrics": "exact", "max_new_tokens": 24},
        "train.steps": 8,
        "optimizer.lr": 5e-3,
    }
    return lambda model, changes: configure(settings | changes, model)


@pytest.mark.parametrize(
    ("model", "ranks", "changes"),
    [
        ("qwen2", 1, {"train.micro_batch_tokens": 60}),
        ("qwen3", 2, {"train.cache_tokens": 150}),
        ("nemotron_h", 4, {"parallel": {"tensor": 2, "pipeline": 2}}),
        slow("nemotron_h", 2, {"parallel.context": 2}),
        slow("mixtral", 2, {"parallel.expert": 2, "train.cache_tokens": 150}),
        ("gemma2", 2, {"train.cache_tokens": 150}),
        ("gpt2", 1, {"lora.rank": 8}),
        slow("llama-yarn", 4, {"parallel": {"context": 2, "tensor": 2}, "lora.rank": 8}),
        slow("mistral", 3, {"parallel.pipeline": 3, "train.micro_batch_tokens": 60}),
        slow("nemotron_h", 1, {"model.backend": "transformers"}),
        slow("qwen3_moe", 2, {"model.backend": "transformers"}),
        slow("llama", 1, {"model.compile": True}),
        slow("phi", 1, {"model.compile": True}),
    ],
)
def test_greedy_replies_equal_those_of_transformers(replying, run, tmp_path, model, ranks, changes):
    config = replying(model, changes)
    run(config, ranks)
    export(config.output, tmp_path / "trained")
    for step, folder in ((0, config.model.source), (8, tmp_path / "trained")):
        replies = [sample["reply"] for sample in read_samples(config.output) if sample["step"] == step]
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
        assert replies == plain_replies(load_plainly(folder), AutoTokenizer.from_pretrained(folder), chats, 24)


def test_rows_leave_the_batch_at_different_times(replying, run):
    config = replying("llama", {"train.steps": 60})
    assert run(config)[-1]["val_exact"] == 1
    assert read_baseline(config.output)["val_exact"] == 0
    assert len({len(sample["reply"]) for sample in read_samples(config.output) if sample["step"] == 60}) == 4


def test_generating_does_not_change_the_run(replying, run):
    config = replying("gpt2", {"train.validate_every": 2, "model.dropout": True})
    silent = override(config, {"eval.metrics": [], "output": f"{config.output}-silent"})
    assert [step["loss"] for step in run(config)] == [step["loss"] for step in run(silent)]


@pytest.mark.parametrize("temperature", [0.5, 1.0])
def test_draws_follow_the_distribution_and_the_seed(temperature):
    logits = torch.full((700,), -torch.inf)
    likely = [0, 3, 255, 256, 699]
    logits[likely] = torch.tensor([0.0, 1.0, -1.0, 0.5, 0.7])
    seeds = [(7, row) for row in range(4000)]
    drawn = draw_tokens(logits.expand(4000, -1), temperature, seeds)
    shares = torch.bincount(drawn, minlength=700) / 4000
    assert shares == pytest.approx((logits / temperature).softmax(0), abs=0.025)
    assert draw_tokens(logits.expand(5, -1), temperature, seeds[30:35]).tolist() == drawn[30:35].tolist()
