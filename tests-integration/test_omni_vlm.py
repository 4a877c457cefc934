import functools
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig

from bridge.data.attachments import Media
from bridge.data.media import read_audio
from bridge.data.rows import BadRowError
from bridge.errors import ConfigError, DataError
from bridge.models.language.tiny import write_rows
from bridge.models.nemotron_omni import tiny
from bridge.training.callbacks import Callback
from bridge.training.export import export, generate
from bridge.training.sampling import Request
from bridge.training.task import create_task
from harness.image_text import write_image_text
from harness.media import write_sound
from harness.omni import load_image_text, mean_loss, processed, read_chats, whole_video
from harness.runs import assert_same_run, load_plainly, plain_loop, stored_tensors


@pytest.fixture(scope="module")
def vlm(configure, tmp_path_factory):
    files = tiny.tiny_files()
    silent = [{"messages": chat} for chat in read_chats(files / "mixed.jsonl") if "audio" not in str(chat)]
    with_videos = write_rows(files / "silent.jsonl", silent[:8])
    without_videos = write_rows(files / "stills.jsonl", [row for row in silent if "video" not in str(row)][:8])
    chats = read_chats(files / "mixed.jsonl")
    heard = write_rows(files / "heard.jsonl", [{"messages": chats[row]} for row in (5, 0, 11, 17)])
    every_kind = write_rows(files / "every-kind.jsonl", [{"messages": chats[row]} for row in (1, 0, 5, 2)])

    @functools.cache
    def inputs(kind):
        if kind == "llava":
            return {"model.source": files / "llava", "data.train": files / "pictures.jsonl"}
        source = write_image_text(tmp_path_factory.mktemp(kind), kind)
        rows = {"gemma3": without_videos, "qwen2_audio": heard, "qwen2_5_omni": every_kind}
        return {"model.source": source, "data.train": rows.get(kind, with_videos)}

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
    before, after = (model.get_encoder(modality="image").state_dict() for model in (source, exported))
    moved = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert moved == ({"merger"} if kind == "qwen2_vl" else set())

    chat = next(chat for chat in read_chats(config.data.train) if chat[0]["content"][0]["type"] == "image")
    inputs = processed(processor, [chat], files := tiny.tiny_files())
    start, shape = int((inputs.pop("labels")[0] >= 0).nonzero()[0]), inputs["input_ids"].shape
    inputs = {name: value[:, :start] if value.shape == shape else value for name, value in inputs.items()}
    expected = processor.decode(exported.generate(**inputs, max_new_tokens=6)[0, start:], skip_special_tokens=True)
    images = tuple(files / part["path"] for part in chat[0]["content"][:2])
    assert generate(tmp_path / "export", [Request("What is there?", images, max_new_tokens=6)]) == [expected]


@pytest.mark.parametrize(
    ("kind", "changes", "trained"),
    [
        ("qwen3_vl", {}, {"visual.merger", "visual.deepstack_merger_list"}),
        ("qwen2_vl", {"model.freeze": "visual"}, set()),
        ("qwen2_vl", {"model.freeze": "vision,projector"}, set()),
        ("qwen2_5_omni", {}, {"visual.merger", "audio_tower.proj"}),
        ("qwen2_audio", {}, {"multi_modal_projector.linear"}),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_projectors_are_found_inside_and_beside_their_towers(vlm, kind, changes, trained):
    names = create_task(vlm(kind, changes)).spec.trained_sizes
    assert {
        ".".join(name.split(".")[1:3]) for name in names if not re.search("language_model|lm_head", name)
    } == trained


def test_each_part_has_its_learning_rate(vlm, run, tmp_path):
    scales = {"visual.blocks": 0.1, "visual.merger": 3, "model.layers": 1}
    changes = {"optimizer.lr_scales": {"vision": 0.1, "projector": 3}, "train.steps": 1}
    with pytest.raises(ConfigError, match="vision is set, but that part is frozen"):
        create_task(vlm("qwen2_vl", changes)).check_settings()
    run(config := vlm("qwen2_vl", changes | {"model.freeze": []}))
    export(config.output, tmp_path / "export")
    before, after = stored_tensors(config.model.source), stored_tensors(tmp_path / "export")
    for part, scale in scales.items():  # Adam's first step is the learning rate
        moved = max((after[name] - before[name]).abs().max() for name in before if name.startswith(part))
        assert float(moved) == pytest.approx(scale * config.optimizer.lr, rel=1e-2)


@pytest.mark.parametrize("kind", ["qwen2_audio", "qwen2_5_omni"])
def test_models_that_hear_equal_a_plain_loop_and_export_whole(vlm, run, tmp_path, kind):
    config = vlm(kind, {"model.freeze": [], "optimizer.lr": 1e-4})
    abilities = create_task(config).spec.abilities
    assert abilities.batching == "packed", abilities.reason
    model, processor = load_image_text(config.model.source)
    rows = [processed(processor, [chat], tiny.tiny_files()) for chat in read_chats(config.data.train)] * 3
    steps = run(config)
    assert_same_run(steps, plain_loop(model, config, [rows[start : start + 4] for start in (0, 4, 8)]))

    export(config.output, exported := tmp_path / "export", step=2)
    assert steps[2]["loss"] == first_rows_loss(config, *load_image_text(exported))
    source = Path(config.model.source)
    assert stored_tensors(exported).keys() == stored_tensors(source).keys()
    assert {file.name for file in source.iterdir()} <= {file.name for file in exported.iterdir()}
    assert AutoConfig.from_pretrained(exported).architectures == AutoConfig.from_pretrained(source).architectures
    assert generate(exported, [Request("?", audio=(tiny.tiny_files() / "media/5-0.wav",), max_new_tokens=2)])


def test_qwen_omni_hears_a_video_as_its_processor_interleaves_it(vlm, run, tmp_path):
    film = write_sound(tmp_path / "a.mp4", 0.4 * np.sin(np.arange(48_000) / 5), frames=12)
    chat = [{"role": "user", "content": [{"type": "video", "path": "a.mp4"}]}, {"role": "assistant", "content": "A."}]
    changes = {"data.train": write_rows(tmp_path / "rows.jsonl", [{"messages": chat}]), "data.video_sound": True}
    config = vlm("qwen2_5_omni", changes | {"train.steps": 1, "train.batch_size": 1})
    model, processor = load_image_text(config.model.source)
    frames, metadata = whole_video(film)
    video = {"videos": [frames], "video_metadata": [metadata], "do_sample_frames": True, "fps": 2.0}
    sound = {"audio": [read_audio(film, 16000)], "load_audio_from_video": True, "audio_from_video_indices": [0]}
    inputs = processor(text=[processor.apply_chat_template(chat)], **video, **sound, return_tensors="pt")
    labels = torch.full_like(inputs["input_ids"], -100)
    labels[0, -4:-1] = inputs["input_ids"][0, -4:-1]
    expected = model(**inputs, labels=labels, use_audio_in_video=True).loss.item()
    assert run(config)[0]["loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("changes", "seconds"), [({"data.video_fps": 4}, 0.5), ({"data.video_max_frames": 2}, 3.0)])
def test_qwen_omni_is_told_how_far_apart_a_silent_videos_frames_are(vlm, tmp_path, changes, seconds):
    film = write_sound(tmp_path / "a.mp4", np.zeros(48_000), frames=12)
    outputs = create_task(vlm("qwen2_5_omni", changes)).frontend._process([[Media("video", film)]], padding=False)
    assert outputs["video_second_per_grid"].tolist() == pytest.approx([seconds])


def test_qwen_omni_refuses_heard_videos_of_two_rates(vlm, tmp_path):
    films = [write_sound(tmp_path / f"{n}.mp4", 0.4 * np.sin(np.arange(16_000 * n) / 5), frames=4 * n) for n in (1, 2)]
    frontend = create_task(vlm("qwen2_5_omni", {"data.video_sound": True, "data.video_max_frames": 2})).frontend
    with pytest.raises(BadRowError, match="seen at 1 and 2 frames a second"):
        frontend.expand([Media("video", film) for film in films])


def test_a_recording_that_the_processor_would_cut_is_refused(vlm, tmp_path):
    tiny.write_tone(tmp_path / "a.wav", "low", 2.5)
    rows = write_rows(tmp_path / "rows.jsonl", [{"audio": "a.wav", "text": "Low."}])
    with pytest.raises(DataError, match=r"2\.5 s, and this model hears 2 s at most"):
        create_task(vlm("qwen2_audio", {"data.train": rows})).prepare()


@pytest.mark.parametrize(
    ("kind", "gib", "is_enough"), [("llava", 1, True), ("llava", 2e-5, False), ("qwen2_audio", 1, True)]
)
def test_a_frozen_tower_encodes_an_item_once_and_the_run_is_the_same(vlm, run, kind, gib, is_enough):
    def counted(gib):
        counts = []

        class Counting(Callback):
            def on_train_start(self, state):
                tower = state.model[0].module.model.get_encoder(modality="image" if kind == "llava" else "audio")
                first = next(m for m in tower.modules() if isinstance(m, torch.nn.Conv1d | torch.nn.Conv2d))
                first.register_forward_hook(lambda module, inputs, output: counts.append(len(output)))

        rows = len(read_chats(vlm(kind).data.train))
        return run(
            vlm(kind, {"model.feature_cache_gib": gib, "train.batch_size": rows}), callbacks=[Counting()]
        ), counts

    (cached, few), (plain, every) = counted(gib), counted(0)
    assert_same_run(cached, plain)
    assert every == [every[0]] * 3
    assert (few == every[:1]) if is_enough else (len(few) == 3 and sum(few) < sum(every))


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
    abilities = create_task(config).spec.abilities
    assert abilities.batching == "packed", abilities.reason
    _, processor = load_image_text(config.model.source)
    rows = [processed(processor, [chat], tiny.tiny_files()) for chat in read_chats(config.data.train)] * 12
    batches = [rows[start : start + 4] for start in (0, 4, 8)]
    assert_same_run(run(config), plain_loop(load_plainly(config.model.source), config, batches))
