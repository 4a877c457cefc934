import json
import random
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from bridge.models.bagel import tiny
from bridge.models.bagel.data.batches import attention_mask
from bridge.models.bagel.nn import attention
from bridge.nn.compiling import compiled_kernels
from bridge.training.export import export, generate
from bridge.training.runtime.hardware import device_type
from bridge.training.sampling import Request
from bridge.training.task import create_task
from bridge.training.verify import verify
from harness.bagel import model_case, run_case, tiny_config
from harness.compiling import need_cpu_attention
from harness.inspection import features, flattened, inspected, read_statistics
from harness.marks import slow
from harness.runs import assert_same_run, column, stored_tensors


def test_the_official_outputs_on_this_device():
    case = model_case()
    for name, output in run_case(case).items():
        torch.testing.assert_close(output, case.expected[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.1)])
def test_attention_equals_the_dense_mask(is_compiled, dtype, tolerance):
    if is_compiled and device_type() == "cpu":
        need_cpu_attention()
    torch.manual_seed(0)
    for draw in map(random.Random, range(6)):
        lengths = [[draw.choice([2, 3, 7, 70]) for _ in range(draw.randint(0, 5))] for _ in range(4)] + [[2, 600]]
        modes = [[draw.choice(["causal", "causal", "full", "noise"]) for _ in sample] for sample in lengths]
        visible = torch.block_diag(*(attention_mask(*sample) == 0 for sample in zip(lengths, modes, strict=True)))
        rows = np.random.RandomState(0).permutation(len(visible) + 3)  # the last three are padding
        inputs = [torch.randn(len(rows), heads, 16, requires_grad=True) for heads in (4, 2, 2)]
        upstream = torch.randn(len(rows), 4, 16)

        query, key, value = (x[rows[:-3]].repeat_interleave(4 // x.shape[1], 1).transpose(0, 1) for x in inputs)
        expected = torch.zeros_like(upstream)
        expected[rows[:-3]] = ((query @ key.mT / 4).masked_fill(~visible, -torch.inf).softmax(-1) @ value).transpose(
            0, 1
        )
        planned = attention.SplitAttention(attention.runs_of(lengths, modes, rows), len(rows)).to(
            torch.device(device_type())
        )
        with compiled_kernels(is_compiled):
            output = planned(*(x.to(device_type(), dtype) for x in inputs)).float().cpu()
        results = [[y, *torch.autograd.grad(y, inputs, upstream)] for y in (output, expected)]
        torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        slow({"ema.decay": 0.9, "model.timestep_shift": 3}),
        {"parallel.tensor": 2, "model.recompute": True, "loss": {"ce_reweighting": True, "ce_weight": 0.25}},
    ],
    ids=["data", "tensor"],
)
def test_verify_passes_on_two_ranks(tmp_path, run, changes):
    results = list(verify(tiny_config(tmp_path, changes | {"packing.expected_tokens": 120}), 2, launcher=run))
    assert [result.name for result in results if not result.holds or result.loss_difference is None] == []


@pytest.mark.slow
def test_compiled_kernels_change_nothing(tmp_path, run):
    eager, compiled = (run(tiny_config(tmp_path / str(c), {"model.compile": c})) for c in (False, True))
    assert_same_run(compiled, eager)


def test_lora_on_tensor_ranks(tmp_path, run):
    """Inspection must also leave out the padding that makes each kind of token divide."""
    changes = {"lora": {"rank": 2, "targets": "q_proj,down_proj,o_proj_moe_gen,fc2"}, "train.batch_size": 1}
    changes |= inspected(features(tensors=["output"], stats=["l2_norm"]))
    alone = run(tiny_config(tmp_path / "alone", changes))
    assert_same_run(run(tiny_config(tmp_path / "shared", changes | {"parallel.tensor": 2}), ranks=2), alone)
    statistics = [flattened(read_statistics(tmp_path / name)[1]) for name in ("shared", "alone")]
    assert statistics[0] == pytest.approx(statistics[1], rel=1e-4)


def test_verify_catches_a_wrong_attention_mode(tmp_path, run, monkeypatch):
    def all_causal(split_lens, modes, rows):
        return attention.runs_of(split_lens, [["causal"] * len(sample) for sample in modes], rows)

    monkeypatch.setattr("bridge.models.bagel.nn.pack.runs_of", all_causal)
    assert not next(verify(tiny_config(tmp_path, {"train.batch_size": 1}), 1, launcher=run)).holds


@pytest.mark.parametrize("layout", [{"overlap": True}, {"tensor": 2}])
def test_ranks_whose_packs_lack_different_modalities(tmp_path, run, layout):
    """A pack is one sample: text alone, a question about an image, or an image to draw."""
    turns = [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "Hi"}]
    looking = [{"from": "human", "value": "<image>"}, turns[1]]
    kinds = {
        "t": {"conversations": turns},
        "q": {"image": "0.png", "conversations": looking},
        "d": {"image": "1.png", "text": "A"},
    }
    (rows := tmp_path / "rows.jsonl").write_text("".join(json.dumps(kinds[kind]) + "\n" for kind in "tdqtttddqd"))
    group = [{"path": rows, "images": tiny.tiny_files() / "images"}]
    changes = {"data": {"train": group, "validation": group, "shuffle": False}, "train.steps": 5}
    changes["packing"] = {"expected_tokens": 2, "max_tokens": 100}

    alone = run(tiny_config(tmp_path / "alone", changes))
    assert ["ce_loss" in step for step in alone] == [True, True, True, False, True]
    assert ["mse_loss" in step for step in alone] == [True, False, False, True, True]
    for step in alone:
        assert step["loss"] == pytest.approx(step.get("ce_loss", 0) + step.get("mse_loss", 0))
    assert alone[-1]["val_loss"] == pytest.approx(alone[-1]["val_ce_loss"] + alone[-1]["val_mse_loss"])
    shared = run(tiny_config(tmp_path / "shared", changes | {"parallel": layout}), ranks=2)
    assert_same_run(shared, alone)
    assert shared[-1]["val_loss"] == pytest.approx(alone[-1]["val_loss"], abs=1e-4)


def test_resuming_on_other_ranks_continues_the_stream(tmp_path, run):
    """One pack a step, so the second rank has none. Small packs keep the buffer in use."""
    changes = {"train.steps": 6, "train.batch_size": 1, "packing": {"expected_tokens": 130, "buffer_size": 2}}
    whole = run(tiny_config(tmp_path / "whole", changes))
    run(tiny_config(tmp_path / "cut", changes | {"train.steps": 3}))
    packer = json.loads((tmp_path / "cut/checkpoints/step-3/state.json").read_text())["data"]["packer"]
    assert packer["buffer"] or packer["carried"]
    resumed = run(tiny_config(tmp_path / "cut", changes | {"parallel.overlap": True}), ranks=2)
    assert_same_run(resumed, whole)
    assert column(resumed, "samples_packed") == column(whole, "samples_packed")


@pytest.mark.parametrize("expert", ["understanding", "generation"])
def test_a_merged_lora_export_is_the_source_but_for_that_expert(tmp_path, run, expert):
    source = tiny.write_model(tmp_path / "source", "bfloat16")
    changes = {"model": {"source": source, "precision": "bf16"}, "lora": {"rank": 2, "expert": expert}}
    run(tiny_config(tmp_path / "run", changes | {"optimizer.lr": 0.02, "packing.expected_tokens": 100}))
    export(tmp_path / "run", tmp_path / "merged")

    before, after = stored_tensors(source), stored_tensors(tmp_path / "merged")
    assert {n: (t.shape, t.dtype) for n, t in after.items()} == {n: (t.shape, t.dtype) for n, t in before.items()}
    matrices = [
        name for name, tensor in before.items() if name.startswith("language_model.model.layers") and tensor.ndim == 2
    ]
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in matrices if ("_moe_gen" in name) == (expert == "generation")}

    shutil.rmtree(source)
    request = Request("red", out=tmp_path / "red.png", seed=0, options={"steps": 3, "height": 8})
    with Image.open(generate(tmp_path / "merged", [request])[0]) as image:
        assert image.size == (16, 8)
        assert np.asarray(image).std() > 0


def test_an_adapter_continues_where_the_merged_model_would(tmp_path, run):
    run(tiny_config(tmp_path / "run", {"lora": {"rank": 2, "dora": True}}))
    export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    export(tmp_path / "run", tmp_path / "merged")
    config = tiny_config(tmp_path / "again", {"lora.adapter": tmp_path / "adapter", "train.steps": 1})
    assert run(config)[0]["loss"] == pytest.approx(create_task(config).reference_loss(tmp_path / "merged", 1), abs=1e-4)


def test_frozen_parts_stay_and_the_average_is_exported(tmp_path, run):
    run(tiny_config(tmp_path / "run", {"model.freeze": "vit,understanding", "ema.decay": 0.75, "train.steps": 1}))
    export(tmp_path / "run", tmp_path / "average")
    export(tmp_path / "run", tmp_path / "latest", ema=False)
    start, average, latest = map(
        stored_tensors, (tiny.tiny_files() / "model", tmp_path / "average", tmp_path / "latest")
    )
    for name, tensor in start.items():
        learns = "_moe_gen" in name or name.startswith(("connector", "vae2llm", "llm2vae", "time_embedder"))
        assert torch.equal(latest[name], tensor) != learns, name
        torch.testing.assert_close(average[name], 0.75 * tensor + 0.25 * latest[name])
