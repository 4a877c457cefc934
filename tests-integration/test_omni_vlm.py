import functools

import pytest
import torch
from peft import PeftModel

from bridge.models.language.tiny import write_rows
from bridge.models.nemotron_omni import tiny
from bridge.training.export import export, generate
from bridge.training.sampling import Request
from bridge.training.task import create_task
from harness.image_text import write_image_text
from harness.omni import load_image_text, mean_loss, processed, read_chats
from harness.runs import assert_same_run, load_plainly, plain_loop, stored_tensors


@pytest.fixture(scope="module")
def vlm(configure, tmp_path_factory):
    files = tiny.tiny_files()
    silent = [{"messages": chat} for chat in read_chats(files / "mixed.jsonl") if "audio" not in str(chat)]
    with_videos = write_rows(files / "silent.jsonl", silent[:8])
    without_videos = write_rows(files / "stills.jsonl", [row for row in silent if "video" not in str(row)][:8])

    @functools.cache
    def inputs(kind):
        if kind == "llava":
            return {"model.source": files / "llava", "data.train": files / "pictures.jsonl"}
        source = write_image_text(tmp_path_factory.mktemp(kind), kind)
        return {"model.source": source, "data.train": without_videos if kind == "gemma3" else with_videos}

    defaults = {"train.batch_size": 4, "checkpoint.every": 2}
    return lambda kind, changes=None: configure(inputs(kind) | defaults | (changes or {}), recipe="vlm-tiny")


def first_rows_loss(config, model, processor):
    return pytest.approx(mean_loss(model, processor, config.data.train, slice(4)).item(), abs=1e-4)


@pytest.mark.parametrize("kind", ["llava", "qwen2_vl"])
def test_losses_are_transformers_before_and_after_training(vlm, run, tmp_path, kind):
    config = vlm(kind)
    steps = run(config)
    export(config.output, tmp_path / "export", step=2)
    (source, processor), (exported, its_processor) = map(load_image_text, (config.model.source, tmp_path / "export"))
    assert steps[0]["loss"] == first_rows_loss(config, source, processor)
    assert steps[2]["loss"] == first_rows_loss(config, exported, its_processor)
    torch.testing.assert_close(
        *(m.get_encoder(modality="image").state_dict() for m in (source, exported)), atol=0, rtol=0
    )

    chat = next(chat for chat in read_chats(config.data.train) if chat[0]["content"][0]["type"] == "image")
    inputs = processed(processor, [chat], files := tiny.tiny_files())
    start, shape = int((inputs.pop("labels")[0] >= 0).nonzero()[0]), inputs["input_ids"].shape
    inputs = {name: value[:, :start] if value.shape == shape else value for name, value in inputs.items()}
    expected = processor.decode(exported.generate(**inputs, max_new_tokens=6)[0, start:], skip_special_tokens=True)
    images = tuple(files / part["path"] for part in chat[0]["content"][:2])
    assert generate(tmp_path / "export", [Request("What is there?", images, max_new_tokens=6)]) == [expected]


def test_a_projector_inside_its_tower_can_be_trained(vlm):
    trained = create_task(vlm("qwen2_vl", {"model.freeze": "visual.patch_embed,visual.blocks"})).spec.trained_sizes
    assert {name.split(".")[2] for name in trained if ".visual." in name} == {"merger"}


def test_lora_leaves_frozen_parts_alone_and_loads_in_peft(vlm, run, tmp_path):
    config = vlm("llava", {"lora.rank": 2, "optimizer.lr": 1e-2, "model.recompute": True})
    steps = run(config)
    export(config.output, tmp_path / "adapter", step=2, adapter=True)
    assert {name.split(".")[3] for name in stored_tensors(tmp_path / "adapter")} == {
        "language_model",
        "multi_modal_projector",
    }
    base, processor = load_image_text(config.model.source)
    assert steps[2]["loss"] == first_rows_loss(config, PeftModel.from_pretrained(base, tmp_path / "adapter"), processor)


@pytest.mark.parametrize("rows", [1, 2])
def test_a_rank_without_pictures_equals_one_process(vlm, run, rows):
    changes = {"model.freeze": [], "train.batch_size": rows}
    assert_same_run(run(vlm("qwen2_vl", changes), ranks=2), run(vlm("qwen2_vl", changes)))


@pytest.mark.parametrize("kind", ["llava", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3"])
def test_rows_with_media_are_packed_and_three_steps_equal_a_plain_loop(vlm, run, kind):
    config = vlm(kind, {"model.freeze": [], "optimizer.lr": 1e-4})
    assert create_task(config).spec.abilities.batching == "packed"
    _, processor = load_image_text(config.model.source)
    rows = [processed(processor, [chat], tiny.tiny_files()) for chat in read_chats(config.data.train)] * 12
    batches = [rows[start : start + 4] for start in (0, 4, 8)]
    assert_same_run(run(config), plain_loop(load_plainly(config.model.source), config, batches))
