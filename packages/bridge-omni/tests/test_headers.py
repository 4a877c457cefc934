"""The index reads headers, and must give the rows that decoding does."""

import base64
import random

import numpy as np
import pytest
from PIL import Image

from bridge.data import media, media_folders
from bridge.data.index import TokenIndexer
from bridge.errors import DataError
from bridge.models.nemotron_omni import tiny
from bridge.models.vlm import by_size
from bridge.toys import write_rows
from bridge.training.recipes import load_config
from bridge.training.task import create_task
from harness.data import tokens_and_labels
from harness.image_text import write_image_text
from harness.marks import slow

PICTURE = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAICAAAAADhZOFXAAAADElEQVR4nGNgoA4AAABIAAEuuDx+AAAAAElFTkSuQmCC"
)


def dataset_of(data, changes=None, recipe="omni-tiny"):
    settings = {"data.train": data, "data.shuffle": False, "data.workers": 1, "data.max_length": 1 << 14}
    return create_task(load_config(recipe, settings | (changes or {}))).dataset


def rows_of_many_sizes(folder, count=30):
    generator = random.Random(0)
    rows = []
    for number in range(count):
        names = [f"{number}-{place}.jpg" for place in range(1 + (number % 5 == 0))]
        for name in names:
            tiny.picture("red", generator.randint(20, 300), generator.randint(20, 300)).save(folder / name)
        rows.append({"images": names, "question": "What?", "answer": "Red."})
    return rows


@pytest.mark.parametrize(
    "model", ["nemotron", "qwen2_5_vl", slow("llava"), slow("qwen2_vl"), slow("qwen3_vl"), slow("gemma3")]
)
def test_headers_give_the_tokens_of_decoded_media(model, tmp_path, monkeypatch):
    rows = rows_of_many_sizes(tmp_path)
    if model not in ("llava", "gemma3"):
        tiny.write_video(tmp_path / "a.mp4", "red", 9)
        rows += [{"video": "a.mp4", "text": "Red."}, {"video": ["1-0.jpg", "2-0.jpg"], "text": "Red."}]
    recipe, changes = "omni-tiny", {}
    if model != "nemotron":
        folder = tmp_path / "model"
        source = tiny.write_llava(folder) if model == "llava" else write_image_text(folder, model)
        recipe, changes = "vlm-tiny", {"model.source": source}
    file = write_rows(tmp_path / "rows.jsonl", rows)
    decoded = dataset_of(file, changes | {"data.decode_media": True}, recipe)
    monkeypatch.setattr(media, "read_image", None)
    monkeypatch.setattr(media, "read_frames", None)
    measured = dataset_of(file, changes, recipe)
    assert tokens_and_labels(measured) == tokens_and_labels(decoded)
    assert measured.train.fingerprint == decoded.train.fingerprint


@pytest.mark.slow
@pytest.mark.hub
def test_headers_give_the_tiles_of_a_released_processor(tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", rows_of_many_sizes(tmp_path))
    changes = {"model.source": "HuggingFaceTB/SmolVLM-256M-Instruct"}
    decoded = dataset_of(file, changes | {"data.decode_media": True}, "vlm")
    assert tokens_and_labels(dataset_of(file, changes, "vlm")) == tokens_and_labels(decoded)


def test_a_processor_that_miscounts_its_tokens_is_found_out(configure, run, tmp_path, monkeypatch):
    monkeypatch.setattr(by_size, "_answer", lambda *arguments, **named: "the same")
    changes = {
        "model.source": write_image_text(tmp_path / "model", "qwen2_5_vl"),
        "data.train": write_rows(tmp_path / "rows.jsonl", rows_of_many_sizes(tmp_path, 6)),
        "data.validation": None,
        "train.preview": [],
    }
    with pytest.raises(DataError, match=r"other tokens than it did for their size.*data\.decode_media=true"):
        run(configure(changes, recipe="vlm-tiny"))


def test_damage_behind_a_sound_header_gives_one_error_or_is_found_by_decoding(bridge, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    Image.fromarray(noise).save(tmp_path / "good.png")
    content = (tmp_path / "good.png").read_bytes()
    (tmp_path / "bad.png").write_bytes(content[:41] + b"\xff" * 100 + content[141:])
    rows = [{"image": name, "text": "Noise."} for name in ["good.png"] * 2 + ["bad.png"]]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    settings = f"data.train={file}", "data.shuffle=false", "train.batch_size=1", "train.steps=4", "output=run"
    status, _, errors = bridge("train", "omni-tiny", *settings, "model.compile=false")
    assert (status, errors.count("Error: ")) == (2, 1)
    assert f"rows.jsonl, line 3: has an image ({tmp_path / 'bad.png'}) that cannot be decoded" in errors
    assert (tmp_path / "run/checkpoints/step-2").is_dir()
    assert len(dataset_of(file, {"data.decode_media": True, "data.max_bad_rows": 1}).train) == 2


def test_a_picture_that_is_added_or_changed_costs_only_its_neighbours(tmp_path, monkeypatch):
    def add(name, colour="red"):
        tiny.picture(colour, 32, 32).save(tmp_path / f"{name}.png")
        (tmp_path / f"{name}.txt").write_text(name)

    def counted(self, part, rows, block):
        done.extend(row.value["text"] for row in rows)
        real(self, part, rows, block)

    done, real = [], TokenIndexer.add
    monkeypatch.setattr(TokenIndexer, "add", counted)
    monkeypatch.setattr(media_folders, "_MEAN_RUN_LENGTH", 4)
    for number in range(10, 70):
        add(f"p{number}")
    before = dataset_of(tmp_path).train.fingerprint
    for name, colour in (("p00", "red"), ("p40", "blue")):
        done.clear()
        add(name, colour)
        dataset = dataset_of(tmp_path)
        assert name in done
        assert len(done) < 15
    assert dataset.train.fingerprint != before
    assert dataset.train.take(60, 1)[0].origin == f"{tmp_path}, item 61"


def test_the_fingerprint_of_earlier_checkpoints_covers_all_of_each_file(tmp_path):
    """The value is that of the last release with one hash over all rows."""
    (tmp_path / "a.png").write_bytes(PICTURE)
    rows = [{"images": ["a.png", "a.png"], "text": "Two."}, {"text": "None."}]
    assert (
        dataset_of(write_rows(tmp_path / "rows.jsonl", rows)).train.earlier_fingerprint()[:24]
        == "bd57e74d75eb4adef53f1ed0"
    )
