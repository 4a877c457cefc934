"""Recomputation that keeps attention, tiles and offloading save memory, and change nothing else."""

import pytest
import torch

from bridge.assembly import tiling
from bridge.nn.attention import attend
from bridge.nn.recomputation import KeptAttention, keep_in_place, kept_attention
from bridge.nn.segments import Segments
from bridge.nn.tiled_attention import TiledAttention
from bridge.training.overrides import override
from bridge.training.recipes import load_config
from harness.marks import slow
from harness.runs import assert_same_run

KEEP = {"model.recompute": "keep_attention"}
OFFLOAD = {"model.recompute": True, "model.offload": True}


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiling, "TILE_TOKENS", {"cpu": 100, "cuda": 100})


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    ("model", "base", "changes"),
    [
        ("llama-biases", {"lora.rank": 2}, OFFLOAD | KEEP),
        ("gemma2", {}, OFFLOAD | KEEP),
        ("phi", {"lora.rank": 2, "model.quantize": "nf4"}, OFFLOAD),
        slow("nemotron_h", {}, KEEP),
        slow("qwen3", {"model.compile": True}, OFFLOAD | KEEP),
        slow("phi", {"model.compile": True}, OFFLOAD | KEEP),
    ],
)
def test_the_run_stays_the_same(configure, run, model, base, changes):
    assert_same_run(run(configure(base | changes, model)), run(configure(base, model)))


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("recipe", [slow(name) for name in ("vlm", "omni", "wan", "flux", "bagel")])
def test_so_does_that_of_every_kind_of_model(run, tmp_path, recipe):
    short = {"train.steps": 2, "model.precision": "fp32", "logging.tensorboard": False, "train.preview": []}
    config = load_config(f"{recipe}-tiny", short | {"output": tmp_path / "plain"})
    assert_same_run(run(override(config, OFFLOAD | KEEP | {"output": tmp_path / "lean"})), run(config))


@pytest.mark.parametrize(("recompute", "calls_per_layer"), [(False, 1), (True, 2), ("keep_attention", 1)])
def test_kept_attention_runs_once(configure, run, monkeypatch, recompute, calls_per_layer):
    calls = []
    forward = TiledAttention.forward
    monkeypatch.setattr(TiledAttention, "forward", lambda *arguments: calls.append(1) or forward(*arguments))
    run(configure({"model.recompute": recompute, "train.steps": 1}))
    assert len(calls) == 3 * calls_per_layer


def test_kept_attention_survives_a_block_that_reuses_its_memory():
    x = torch.randn(5, 2, 8)
    segments = Segments.of([2, 3])
    expected = attend(x, x, x, segments)
    kept = KeptAttention(keep_in_place)
    token = kept_attention.set(kept)
    try:
        attend(x, x, x, segments).zero_()
        kept.is_replaying = True
        assert torch.equal(attend(x, x, x, segments), expected)
    finally:
        kept_attention.reset(token)
