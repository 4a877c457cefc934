import json
import shutil
from pathlib import Path

import av
import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from bridge.data.media import probe_video, read_frames
from bridge.diffusion import tiny
from bridge.diffusion.autoencoder import VideoAutoencoder
from bridge.diffusion.data.buckets import Buckets, read_pixels
from bridge.diffusion.pictures import write_sample
from bridge.errors import ConfigError, DataError, UserError
from bridge.training.export import generate
from bridge.training.recipes import load_config
from bridge.training.sampling import Request
from bridge.training.task import create_task
from demos.diffusion import direction_of, draw_clip
from harness.diffusion import tiny_config
from harness.docs import blocks, run_page
from harness.pipelines import toy_config, toy_files

RATIOS = load_config("wan").data.aspect_ratios


@pytest.fixture
def clips(tmp_path):
    return tiny.write_clips(tmp_path / "clips", [(32, 16, 7), (16, 16, 1), (16, 32, 5), (16, 16, 2)])


@pytest.fixture
def prepare(tmp_path):
    def run(source, changes=None, name="wan", rows_per_shard=None):
        task = create_task(tiny_config(name, tmp_path / "run", {"data.train": source} | (changes or {})))
        findings = task.write_shards(tmp_path / "shards", rows_per_shard, (changes or {}).keys())
        reading = {"data.train": tmp_path / "shards", "data.shuffle": False}
        stream = create_task(tiny_config(name, tmp_path / "run", reading)).dataset.train
        return list(map(stream.take(0, len(stream)).__getitem__, range(len(stream)))), findings

    return run


@pytest.mark.parametrize(
    ("resolution", "size", "bucket"),
    [
        (632, (1920, 1080), (832, 480)),
        (632, (1080, 1920), (480, 832)),
        (960, (3840, 2160), (1280, 720)),
        (1024, (3000, 2950), (1024, 1024)),
        (632, (320, 240), (320, 240)),
        (632, (41, 40), (48, 48)),
        (632, (3, 2), (16, 16)),
    ],
)
def test_buckets(resolution, size, bucket):
    assert Buckets(resolution, RATIOS, 16, 81, 4, None).size_for(*size) == bucket


def test_frames_are_taken_by_time_and_pictures_from_the_middle(tmp_path):
    frames = torch.zeros(30, 16, 48, 3, dtype=torch.uint8)
    frames[:, :, 16:32] = 8 * torch.arange(30)[:, None, None, None]
    write_sample(frames, tmp_path / "clip.mp4", fps=30)
    cut = Buckets(16, [1], 16, 81, 4, fps=10).cut_for(tmp_path / "clip.mp4")
    assert (cut.frames, cut.fps, cut.frames_left_out) == (tuple(range(0, 27, 3)), 10, 1)
    levels = (read_pixels(tmp_path / "clip.mp4", cut).mean((0, 2, 3)) + 1) * 127.5
    torch.testing.assert_close(levels, 8.0 * torch.tensor(cut.frames), atol=3, rtol=0)


def test_shards_hold_what_the_pipeline_would_compute(prepare, clips):
    stored, findings = prepare(clips)
    assert [clip.latents.shape[1:] for clip in stored] == [(2, 2, 4), (1, 2, 2), (2, 4, 2), (1, 2, 2)]
    assert any(notice.startswith("2 clips lost their last frames") for notice in findings.notices)
    pipeline = diffusers.WanPipeline.from_pretrained(load_config("wan-tiny").model.source)
    pixels = torch.from_numpy(read_frames(clips / "0000.mp4", range(5))).movedim(-1, 0) / 127.5 - 1
    mean, std = (torch.tensor(pipeline.vae.config[f"latents_{name}"]).view(-1, 1, 1, 1) for name in ("mean", "std"))
    torch.testing.assert_close(stored[0].latents, (pipeline.vae.encode(pixels[None]).latent_dist.mean[0] - mean) / std)
    text = pipeline.encode_prompt("a red square moving left")[0][0]
    torch.testing.assert_close(stored[0].caption.text, text[text.any(1)])


@pytest.mark.parametrize(
    ("name", "table", "changes"),
    [
        ("metadata.csv", '\ufeffFile Name;Caption\r\n0001.png;"a café;\r\nopen"\r\n', {}),
        ("captions.jsonl", json.dumps({"image": "0001.png", "text": "a café;\nopen"}), {}),
        ("t.tsv", 'at\tsays\n0001.png\t"a café;\nopen"\n', {"data.columns.file": "at", "data.columns.caption": "says"}),
    ],
)
def test_tables_of_captions(prepare, clips, name, table, changes):
    (clips / name).write_bytes(table.encode())
    (clip,), _ = prepare(clips / name, changes)
    assert (clip.metadata["file"], clip.metadata["caption"]) == ("0001.png", "a café;\nopen")


def test_a_video_of_varying_rate_is_cut_by_time(tmp_path):
    times = [n / 30 for n in range(30)] + [1 + n / 2 for n in range(6)]
    with av.open(tmp_path / "clip.mp4", "w") as container:
        stream = container.add_stream("libx264", 30, {"crf": "0"}, width=16, height=16, pix_fmt="yuv420p")
        for time in times:
            frame = av.VideoFrame.from_ndarray(np.full((16, 16, 3), round(60 * time), np.uint8), format="rgb24")
            frame.pts = round(30 * time)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    cut = Buckets(16, [1], 16, 33, 4, fps=16).cut_for(tmp_path / "clip.mp4")
    shown = (read_pixels(tmp_path / "clip.mp4", cut).mean((0, 2, 3)) + 1) * 127.5 / 60
    expected = [n / 16 for n in range(16)] + [1.0] * 8 + [1.5] * 8 + [2.0]
    assert (cut.fps, shown.tolist()) == (16, pytest.approx(expected, abs=0.05))


@pytest.mark.parametrize(("default", "filled"), [("a [trigger] toy", "a sks toy"), (None, "sks")])
def test_a_trigger_word_and_a_default_caption(prepare, clips, default, filled):
    (clips / "0000.txt").write_text("a fox, asks")
    (clips / "0001.txt").write_text("photo of [trigger], or of sks")
    (clips / "0002.txt").write_text("the sks fox")
    (clips / "0003.txt").unlink()
    with pytest.raises(DataError, match=r"(?s)0001\.png: has \[trigger] in its caption.*or set data\.caption"):
        prepare(clips)
    stored, findings = prepare(clips, {"data.trigger": "sks", "data.caption": default})
    captions = ["sks, a fox, asks", "photo of sks, or of sks", "the sks fox", filled]
    assert [clip.metadata["caption"] for clip in stored] == captions
    assert [len(clip.caption.text) for clip in stored] == [len(caption) + 1 for caption in captions]
    assert "1 clips have no caption of their own, and got the default one" in findings.notices


@pytest.fixture
def prepare_edits(tmp_path):
    tiny.write_clips(tmp_path / "before", [(32, 16, 1), (16, 32, 1)])
    tiny.write_clips(tmp_path / "after", [(16, 16, 1), (16, 16, 1)])

    def run(source, changes=None, name="flux2-klein"):
        changes = {"data.train": tmp_path / source} | (changes or {})
        create_task(toy_config(name, tmp_path / "run", changes)).write_shards(tmp_path / "shards", None, changes)
        examples = create_task(toy_config(name, tmp_path / "run", {"data.train": tmp_path / "shards"})).examples(1)
        return [[tuple(latents.shape[2:]) for latents in e.clip.conditions.references] for e in examples[:2]]

    return run


@pytest.mark.parametrize(
    ("header", "cell", "expected"),
    [
        ("source,target,instruction", "before/0000.png", [(1, 2)]),
        ("image,edited_image,prompt", "before/0000.png", [(1, 2)]),
        ("references,file,caption", '"[""before/0001.png"", ""before/0000.png""]"', [(2, 1), (1, 2)]),
    ],
)
def test_a_table_names_reference_pictures(prepare_edits, tmp_path, header, cell, expected):
    (tmp_path / "edits.csv").write_text(f"{header}\n{cell},after/0000.png,turn it\n")
    assert prepare_edits("edits.csv")[0] == expected


def test_an_edit_whose_source_column_is_unknown_is_refused(prepare_edits, tmp_path):
    (tmp_path / "edits.csv").write_text("before,target,instruction\nbefore/0000.png,after/0000.png,turn it\n")
    with pytest.raises(DataError, match=r"no column with its source\. Set data\.columns\.references"):
        prepare_edits("edits.csv")
    assert prepare_edits("edits.csv", {"data.columns.references": "before"})[0] == [(1, 2)]


def test_a_tables_paths_start_at_the_media_root(prepare_edits, tmp_path):
    (tmp_path / "edits.csv").write_text("source,target,instruction\n0001.png,0000.png,turn it\n")
    assert prepare_edits("edits.csv", {"data.media_root": tmp_path / "before"})[0] == [(2, 1)]


def test_a_folder_holds_reference_pictures(prepare_edits, tmp_path):
    with pytest.raises(DataError, match=r"has 0 reference pictures, and FLUX\.1 Kontext takes 1"):
        prepare_edits("after", name="kontext")
    changes = {"data.references": tmp_path / "before"}
    with pytest.raises(ConfigError, match="for a model that edits images, and this is Qwen-Image"):
        prepare_edits("after", changes, "qwen-image")
    (tmp_path / "before/0001.png").rename(tmp_path / "before/other.png")
    with pytest.raises(DataError, match=r"0001\.png: has 0 pictures named 0001 in"):
        prepare_edits("after", changes)
    Image.open(tmp_path / "before/other.png").save(tmp_path / "before/0001.jpg")
    assert prepare_edits("after", changes) == [[(1, 2)], [(2, 1)]]


def test_image_to_video_refuses_stills(prepare_edits):
    with pytest.raises(DataError, match="has a single frame"):
        prepare_edits("after", name="wan2.2-i2v")


def test_a_table_without_captions_lists_its_columns(prepare, clips):
    (clips / "table.csv").write_text("file,says\n0001.png,a fox\n")
    with pytest.raises(DataError, match=r"line 2: has no column 'caption'; its columns are file, says\. Set data"):
        prepare(clips / "table.csv")


def test_linked_folders_are_followed_once_and_slow_clips_counted(prepare, clips, tmp_path):
    (clips / "linked").symlink_to(tiny.write_clips(tmp_path / "more", [(16, 16, 5)], fps=8))
    (clips / "loop").symlink_to(clips)
    stored, findings = prepare(clips, {"data.fps": 16})
    assert len(stored) == 5
    assert "1 clips are slower than data.fps, and keep their own rate" in findings.notices


def test_only_the_command_line_adds_a_validation_split(clips, tmp_path):
    task = create_task(tiny_config("wan", tmp_path, {"data.train": clips / "0001.png", "data.validation": clips}))
    task.write_shards(tmp_path / "one", None, ["data.train"])
    task.write_shards(tmp_path / "both", None, ["data.train", "data.validation"])
    shards = [sorted(path.name for path in (tmp_path / name).glob("*.tar")) for name in ("one", "both")]
    assert shards == [["train-000000.tar"], ["train-000000.tar", "val-000000.tar"]]


def test_a_missing_source_is_named(prepare, tmp_path):
    with pytest.raises(DataError, match="absent does not exist"):
        prepare(tmp_path / "absent")


def test_a_sample_beyond_the_models_positions_is_refused_before_training(tmp_path):
    model = {"init": "random", "architecture": {"rope_max_seq_len": 3}}
    with pytest.raises(ConfigError, match="the model's 3 positions"):
        create_task(tiny_config("wan", tmp_path, {"model": model, "sample.width": 64})).prepare()


def test_a_new_models_settings_are_typed(tmp_path):
    def settings(architecture):
        changes = {"model": {"init": "random", "architecture": architecture}}
        return create_task(tiny_config("wan", tmp_path, changes)).source.family.settings

    assert settings({"eps": "1e-5"})["eps"] == 1e-5
    with pytest.raises(UserError, match=r"model\.architecture: num_layers is many"):
        settings({"num_layers": "many"})


def test_the_demos_scorer_accepts_only_the_true_motion():
    for seed, direction in enumerate(tiny.DIRECTIONS):
        clip = draw_clip(direction, seed)
        assert direction_of(clip) == direction != direction_of(clip[::-1])
        noise = np.random.default_rng(seed).integers(0, 256, clip.shape)
        assert [direction_of(other) for other in (clip[[0, 0, 0, 0]], clip[[0, 2, 1, 3]], noise)] == [None] * 3


def test_every_bad_clip_is_named_before_any_is_encoded(prepare, clips, tmp_path):
    (clips / "0000.mp4").write_bytes((clips / "0000.mp4").read_bytes()[:300])
    (clips / "0002.txt").unlink()
    (clips / "0003.txt").write_text("long " * 200)
    with pytest.raises(DataError, match="3 of 4 clips cannot be used") as raised:
        prepare(clips)
    for part in ("0000.mp4: has a video", "0002.mp4: has no caption", "0003.mp4: has a caption of 1,000 tokens"):
        assert part in str(raised.value)
    assert list(tmp_path.iterdir()) == [clips]
    stored, findings = prepare(clips, {"data.max_bad_rows": 2, "data.overlong": "truncate"})
    assert (findings.bad_rows, len(stored[1].caption.text)) == (2, 512)
    assert "1 captions were cut to 512 tokens" in findings.notices


def test_an_interrupted_preparation_repeats_only_what_changed(prepare, clips, tmp_path, monkeypatch):
    encode, calls = VideoAutoencoder.encode_clip, []
    load_config("wan-tiny")

    def interrupted(self, pixels):
        calls.append(pixels.shape[2:])
        if len(calls) == 4:
            raise KeyboardInterrupt
        return encode(self, pixels)

    monkeypatch.setattr(VideoAutoencoder, "encode_clip", interrupted)
    with pytest.raises(KeyboardInterrupt):
        prepare(clips, rows_per_shard=2)
    assert not (tmp_path / "shards").exists()
    (clips / "0000.txt").write_text("another caption")
    resumed, _ = prepare(clips, rows_per_shard=2)
    assert calls[4:] == [(16, 32), (16, 16)]
    files = {path.name: path.read_bytes() for path in (tmp_path / "shards").glob("*.tar")}
    assert (len(files), resumed[0].metadata["caption"]) == (2, "another caption")
    shutil.rmtree(tmp_path / "shards")
    prepare(clips, rows_per_shard=2)
    assert files == {path.name: path.read_bytes() for path in (tmp_path / "shards").glob("*.tar")}
    assert {path.name for path in tmp_path.iterdir()} == {"clips", "shards"}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("wan", {"data.frames": 8}, "such as 5"),
        ("wan", {"train.steps": 3}, "train.steps has no effect on shards"),
        ("wan", {"data.max_length": 3}, "would have 4 tokens"),
        ("flux", {}, "0000.mp4: is a video"),
    ],
)
def test_what_cannot_be_prepared(prepare, clips, name, changes, message):
    with pytest.raises(UserError, match=message):
        prepare(clips, changes, name)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"out": None}, "--out"),
        ({"out": Path("clip.avi")}, "should end in"),
        ({"options": {"width": 40}}, "multiple of 16"),
        ({"options": {"frames": 8}}, "such as 5"),
        ({"options": {"width": 8192, "height": 8192}}, "the limit is"),
        ({"options": {"embedded_guidance": 2}}, "for FLUX-dev"),
        ({"out": Path("clip.webp")}, "67,392 pixels wide"),
        ({"temperature": 1.0}, "are for text"),
        ({"prompt": "long " * 200}, "Shorten it"),
    ],
)
def test_what_cannot_be_sampled(tmp_path, request_, message):
    with pytest.raises(ConfigError, match=message):
        generate(
            load_config("wan-tiny").model.source, [Request(**{"prompt": "", "out": tmp_path / "a.mp4"} | request_)]
        )


def test_the_manual_runs(tmp_path, monkeypatch, capfd):
    wan, flux = (Path(load_config(f"{name}-tiny").model.source) for name in ("wan", "flux"))
    monkeypatch.chdir(tmp_path)
    tiny.write_clips(Path("clips"), [(32, 16, 5), (16, 16, 9), (32, 16, 6), (16, 32, 5)])
    tiny.write_clips(Path("photos"), [(16, 16, 1)])
    for name in ("day", "night"):
        write_sample(tiny.moving_square(32, 32, 1, "up", "red", seed=0), Path(name, "street.jpg"))
    Path("edits.csv").write_text(blocks("docs/diffusion.md", "csv")[0])
    shutil.copyfile(flux / "transformer/diffusion_pytorch_model.safetensors", "tuned.safetensors")
    for part in tiny.t5_parts():
        part.save_pretrained("t5")
    replace = {
        "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": wan,
        "black-forest-labs/FLUX.1-dev": flux,
        "black-forest-labs/FLUX.1-Kontext-dev": toy_files("kontext") / "model",
        "Wan-AI/Wan2.2-I2V-A14B-Diffusers": toy_files("wan2.2-i2v") / "model",
        "height=480, width=832, num_frames=81": "height=16, width=32, num_frames=5, num_inference_steps=2",
    }
    one_step = {"train.steps=1000": "train.steps=1 train.batch_size=1 sample.steps=2"}
    run_page("docs/diffusion.md", replace | one_step, capture=capfd)
    encoders = {"stabilityai/sd-vae-ft-mse": flux / "vae", "google-t5/t5-small": "t5"}
    demo = ("export PYTHONPATH", "python -m demos", "bridge prepare squares", "bridge train tools")
    run_page("docs/diffusion-reference.md", encoders | one_step, skip=demo)
    video = probe_video(Path("fox.mp4"))
    assert (video.width, video.height, video.frames, video.fps) == (32, 16, 5, pytest.approx(16))
    assert probe_video(Path("small.gif")).frames == 5
