"""The files and the rows that phones, browsers and public data sets give."""

import json
import shutil
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import soundfile
import torch
import transformers
from PIL import Image

from bridge.data.media import Excerpt, probe_video, read_frames
from bridge.errors import ConfigError, DataError
from bridge.models.nemotron_omni import tiny
from bridge.toys import write_rows
from bridge.training.recipes import load_config
from bridge.training.task import create_task
from harness.data import sequences_of
from harness.docs import run_bridge
from harness.forks import run_forked
from harness.image_text import write_image_text
from harness.media import write_sound
from harness.omni import whole_video
from harness.runs import column

FAULTS = Path(__file__).parents[2] / "bridge-training/tests/faults/media"
TONE = 0.4 * np.sin(np.arange(32_000) / 5)


def task_on(data, changes=None, recipe="omni-tiny"):
    return create_task(load_config(recipe, {"data.train": data, "data.shuffle": False} | (changes or {})))


def items_of(task):
    return [[span.media for span in sequence.media] for sequence in sequences_of(task.dataset)]


def only_item(folder, row, changes=None, recipe="omni-tiny"):
    task = task_on(write_rows(folder / "rows.jsonl", [row | {"text": "?"}]), changes, recipe)
    ((item,),) = items_of(task)
    return task.frontend, item


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """As released, with the older names of its limits on size."""
    folder = write_image_text(tmp_path_factory.mktemp("qwen"), "qwen2_5_vl")
    stored = json.loads((folder / "processor_config.json").read_text())
    stored["image_processor"] |= {"min_pixels": 56 * 56, "max_pixels": 280 * 280}
    (folder / "processor_config.json").write_text(json.dumps(stored))
    return folder


def test_a_phones_and_a_browsers_files_train(configure, run, tmp_path):
    picture = tiny.picture("red", 96, 64)
    pillow_heif.from_pillow(picture).save(tmp_path / "a.HEIC")
    picture.save(tmp_path / "a.avif")
    write_sound(tmp_path / "a.m4a", TONE)
    write_sound(tmp_path / "a.webm", TONE)
    write_sound(tmp_path / "film.webm", TONE, frames=8)
    files = {"a.HEIC": "image", "a.avif": "image", "a.m4a": "audio", "a.webm": "audio", "film.webm": "video"}
    rows = write_rows(tmp_path / "rows.jsonl", [{kind: name, "text": name} for name, kind in files.items()])
    changes = {"model.source": tiny.tiny_files() / "nemotron", "data.train": rows, "data.video_sound": True}
    config = configure(changes | {"train.batch_size": 5}, recipe="omni-tiny")
    losses = column(run(config))
    assert losses[0] == pytest.approx(create_task(config).reference_loss(None, 1), abs=1e-4)
    assert losses[2] < losses[0]
    task = create_task(config)
    heard = [len(mel) for (item,) in items_of(task) for mel in task.frontend.features(item).mels]
    assert heard == [200, 200, 200]


def test_nemos_manifest_gives_the_second_that_it_names(tmp_path):
    task = task_on(FAULTS / "nemo.jsonl")
    ((item,),) = items_of(task)
    wave, rate = soundfile.read(FAULTS / "s.mp3", always_2d=True)
    array = {"array": wave[rate : 2 * rate].T.tolist(), "sampling_rate": rate}
    frontend, cut = only_item(tmp_path, {"audio": array})
    torch.testing.assert_close(frontend.features(item).mels, frontend.features(cut).mels, atol=0.05, rtol=0)
    assert not task.dataset.notices()


def test_the_cauldrons_texts_are_turns():
    task = task_on(FAULTS / "cauldron.parquet")
    (sequence,) = sequences_of(task.dataset)
    text = task.source.tokenizer.decode
    assert text(sequence.tokens).endswith("</img>q<|im_end|>\n<|im_start|>assistant\na<|im_end|>\n")
    assert text(sequence.tokens[sequence.trained]) == "a<|im_end|>"


def test_every_spelling_of_an_excerpt_is_the_same_data_and_survives_sharding(tmp_path):
    write_sound(tmp_path / "a.mp4", TONE, frames=8)
    reply = {"role": "assistant", "content": "?"}

    def chat(content):
        return {"messages": [{"role": "user", "content": content}, reply]}

    rows = [
        {"video": "a.mp4", "start": 0.5, "end": 1.5, "text": "?"},
        {"video_path": "a.mp4", "start_time": "00:00.5", "duration": "1.0E+00", "text": "?"},
        chat([{"type": "video", "video": "a.mp4", "video_start": 0.5, "video_end": 1.5}]),
        chat([{"type": "video", "offset": 0.5, "duration": 1}]) | {"videos": ["a.mp4"], "duration": "short"},
        chat("<image>") | {"video": "a.mp4", "offset": 0.5, "end": 1.5},  # LLaVA-Video's marker
    ]
    task = task_on(file := write_rows(tmp_path / "rows.jsonl", rows))
    (item,) = {item for (item,) in items_of(task)}
    assert item.excerpt == Excerpt(0.5, 1.5)
    frames, metadata = task.frontend.sampler(item)
    assert np.array_equal(frames, whole_video(tmp_path / "a.mp4")[0][[2, 4]])
    assert metadata.timestamps == [0, 0.5]
    run_bridge("prepare", str(file), str(tmp_path / "shards"), "--recipe", "omni")
    assert task_on(tmp_path / "shards").dataset.train.fingerprint == task.dataset.train.fingerprint


def test_a_list_of_frames_is_one_video(tmp_path):
    names = [f"{number}.png" for number in range(3)]
    for number, name in enumerate(names):
        Image.new("RGB", (40, 30), (50 * number,) * 3).save(tmp_path / name)
    frontend, item = only_item(tmp_path, {"video": {"path": names, "fps": 0.5}})
    frames, metadata = frontend.sampler(item)
    assert (frames.mean((1, 2, 3)).tolist(), metadata.timestamps) == ([0, 50, 100], [0, 2, 4])
    run_bridge("prepare", str(tmp_path / "rows.jsonl"), str(tmp_path / "shards"), "--recipe", "omni")
    ((sharded,),) = items_of(task_on(tmp_path / "shards"))
    assert np.array_equal(frontend.sampler(sharded)[0], frames)
    assert [file.location.name for file in only_item(tmp_path, {"video": names})[1].files] == names


def test_frames_of_a_varying_rate_are_chosen_by_time(tmp_path):
    frontend, item = only_item(tmp_path, {"video": str(FAULTS / "vfr.mp4")})
    video = probe_video(item.source())
    frames, metadata = frontend.sampler(item)
    on_show = [sum(shown <= time + 0.5 / video.fps for shown in video.times) - 1 for time in metadata.timestamps]
    assert on_show != metadata.frames_indices
    assert np.array_equal(frames.transpose(0, 2, 3, 1), read_frames(item.source(), on_show))


def test_folders_with_captions_or_a_list_and_a_media_root_are_the_same_data(tmp_path):
    (captioned := tmp_path / "captioned").mkdir()
    for colour in ("blue", "red"):
        tiny.picture(colour, 40, 40).save(captioned / f"{colour}.png")
    listed = shutil.copytree(captioned, tmp_path / "listed")
    (listed / "metadata.csv").write_text("file_name,caption\nblue.png,blue\nred.png,red\n")
    (captioned / "blue.txt").write_text("blue\r\n", encoding="utf-8-sig")
    with pytest.raises(DataError, match=r"red\.png has no caption"):
        task_on(captioned).prepare()
    (captioned / "red.png.txt").write_text("red")
    apart = shutil.copy(listed / "metadata.csv", tmp_path)
    tasks = task_on(captioned), task_on(listed), task_on(apart, {"data.media_root": listed})
    assert len({task.dataset.train.fingerprint for task in tasks}) == 1
    assert [task.dataset.notices() for task in tasks] == [[]] * 3
    with pytest.raises(ConfigError, match="is not a folder"):
        task_on(apart, {"data.media_root": tmp_path / "gone"}).prepare()


@pytest.mark.parametrize("recipe", ["omni-tiny", "vlm-tiny"])
def test_rows_without_any_media_are_an_error(tmp_path, recipe):
    rows = write_rows(tmp_path / "rows.jsonl", [{"photo": "a.png", "prompt": "?", "response": "!"}])
    with pytest.raises(DataError, match=r"No row has an image.*photo.*data\.columns\.image"):
        task_on(rows, recipe=recipe).prepare()


@pytest.mark.parametrize(
    ("options", "own", "grid"),
    [
        ({}, {}, [16, 24]),
        ({"max_pixels": 140 * 140}, {}, [8, 12]),
        ({"size": {"shortest_edge": 784, "longest_edge": 140 * 140}}, {}, [8, 12]),
        ({"image_processor": {"max_pixels": 140 * 140}}, {}, [8, 12]),
        ({"video_processor": {"max_pixels": 140 * 140}}, {}, [16, 24]),
        ({}, {"max_pixels": 140 * 140}, [8, 12]),
        ({}, {"resized_width": 56, "resized_height": 112}, [8, 4]),
    ],
    ids=str,
)
def test_sizes_take_effect(qwen, tmp_path, options, own, grid):
    tiny.picture("red", 600, 400).save(tmp_path / "a.png")
    changes = {"model.source": qwen, "model.processor_options": options}
    frontend, item = only_item(tmp_path, {"image": {"path": "a.png", **own}}, changes, "vlm")
    assert frontend.model_inputs([[item]], torch.zeros(1, 1).long())["image_grid_thw"].tolist() == [[1, *grid]]


@pytest.mark.parametrize(
    ("changes", "count"),
    [
        ({}, 16),
        ({"data.video_fps": 1}, 10),
        ({"model.processor_options": {"fps": 0.6}}, 6),
        ({"model.processor_options": {"video_processor": {"max_frames": 8, "max_pixels": 56 * 56}}}, 8),
        ({"model.processor_options": {"num_frames": 4}}, 4),
    ],
    ids=str,
)
def test_the_exported_processor_gives_the_frames_of_training(qwen, tmp_path, changes, count):
    tiny.write_video(tmp_path / "a.mp4", "red", 41)
    task = task_on(
        write_rows(tmp_path / "rows.jsonl", [{"video": "a.mp4", "text": "?"}]), {"model.source": qwen} | changes, "vlm"
    )
    trained = task.frontend.model_inputs(items_of(task), torch.zeros(1, 1).long())
    task.save_assets(tmp_path / "assets")
    frames, metadata = whole_video(tmp_path / "a.mp4")
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "assets")
    served = processor(text=["<|video_pad|>"], videos=[frames], video_metadata=[metadata], return_tensors="pt")
    assert 2 * trained["video_grid_thw"][0, 0] == count
    for name in ("pixel_values_videos", "second_per_grid_ts"):
        torch.testing.assert_close(trained[name], torch.as_tensor(served[name]))


@pytest.mark.slow
def test_a_png_of_11000_pixels_a_side_needs_little_memory(tmp_path):
    Image.new("RGB", (11_000, 11_000), "red").save(tmp_path / "a.png", compress_level=1)
    rows = write_rows(tmp_path / "rows.jsonl", [{"image": "a.png", "text": "Red."}])
    (script := tmp_path / "check.py").write_text(
        "import sys\n"
        "from benchmarks.measuring import process_memory\n"
        "from bridge.training.recipes import load_config\n"
        "from bridge.training.task import create_task\n"
        "task = create_task(load_config('omni-tiny', {'data.train': sys.argv[1]}))\n"
        "before = process_memory('VmRSS')\n"
        "task.prepare()\n"
        "print(process_memory() - before)\n"
    )
    result = run_forked([script, rows])
    assert result.returncode == 0, result.stderr
    assert int(result.stdout.split()[-1]) < 1.25 * 2**30
