import io
import json
import os
import pickle
import random
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from bridge.data.rows import BadRowError
from bridge.diffusion.data.examples import Caption, Clip
from bridge.diffusion.data.pickles import UnsafePickleError, load_tensors
from bridge.diffusion.data.shards import write_members
from bridge.errors import DataError
from bridge.training.check import check
from bridge.training.task import create_task
from harness.diffusion import tiny_config, write_tar

PINNED = Path(__file__).with_name("format-1") / "wan-latents"


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def pickled(latents, text):
    return {"pth": saved(latents), "pickle": pickle.dumps(text), "json": b'{"caption": "a cat"}'}


def own(latents=None, text=None):
    latents = torch.ones(16, 1, 2, 2) if latents is None else latents
    return write_members(Clip(latents, Caption(torch.ones(3, 32) if text is None else text)))


@pytest.fixture
def configured(tmp_path):
    def config(samples, name="wan", changes=None):
        shard = samples if isinstance(samples, Path) else write_tar(tmp_path / "shard-000000.tar", samples)
        return tiny_config(name, tmp_path / "run", {"data.train": shard, "data.shuffle": False} | (changes or {}))

    return config


def clips_of(config):
    stream = create_task(config).dataset.train
    return list(map(stream.take(0, len(stream)).__getitem__, range(len(stream))))


def test_format_1_stays_readable(configured):
    first, second = clips_of(configured(PINNED))
    assert (first.metadata["caption"], first.metadata["fps"]) == ("a red square moving left", 16)
    assert (first.latents.shape, first.caption.text.shape) == ((16, 2, 2, 4), (25, 32))
    assert (second.latents.shape, second.metadata["file"]) == ((16, 1, 2, 2), "0001.png")
    assert (first.latents.sum().item(), first.caption.text.sum().item()) == pytest.approx((19.3060, -85.6180), abs=1e-3)


def test_a_newer_format_is_refused(configured):
    with pytest.raises(DataError, match=r"format 2, and this Bridge reads 1\. Upgrade"):
        clips_of(configured([own() | {"json": b'{"format": 2}'}], changes={"data.max_bad_rows": 5}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_megatron_bridge_shards_of_wan_load(configured, dtype):
    latents, text = torch.randn(2, 4, 6, 16).to(dtype).movedim(-1, 0), torch.randn(300, 32).to(dtype)[10:236]
    text[5:] = 0
    (clip,) = clips_of(configured([pickled(latents, text)]))
    torch.testing.assert_close((clip.latents, clip.caption.text), (latents.float(), text[:5].float()), atol=0, rtol=0)
    assert clip.metadata == {"caption": "a cat"}


def test_megatron_bridge_shards_of_flux_load_and_are_scaled(configured):
    raw, text, pooled = torch.randn(4, 4, 6), torch.randn(8, 32), torch.randn(16)
    texts = [{"prompt_embeds": text, "pooled_prompt_embeds": pooled}, {"t5_embeds": text, "clip_embeds": pooled}, text]
    config = configured([pickled(raw, text) for text in texts], "flux", {"model.text_length": 8})
    for clip, expected in zip(clips_of(config), (pooled, pooled, torch.zeros(16)), strict=True):
        found = clip.latents[:, 0], clip.caption.text, clip.caption.pooled
        torch.testing.assert_close(found, ((raw - 0.12) * 0.36, text, expected))
    report = check(config).data
    assert "in 1 rows, the pooled text is missing" in report.notices[0]
    assert report.largest_pack == 4 * (6 + 8)  # captions take room in FLUX's packs


@pytest.mark.parametrize(
    "name", [b"torch.storage\n_load_from_bytes", b"megatron.core.safe_globals\nsafe_load_from_bytes"]
)
def test_tensors_pickled_with_and_without_megatron_imported(name):
    data, count = re.subn(rb"(torch\.storage|megatron[.\w]+)\n\w+", name, pickle.dumps(torch.eye(2), protocol=3))
    assert (count, load_tensors(data, "pickle").tolist()) == (1, [[1, 0], [0, 1]])


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


class InsideAStorage:
    def __init__(self, payload):
        self.payload = payload

    def __reduce__(self):
        return torch.storage._load_from_bytes, (pickle.dumps(self.payload),)


@pytest.mark.parametrize(
    ("field", "wrap"),
    [
        ("pickle", pickle.dumps),
        ("pth", saved),
        ("pth", pickle.dumps),
        ("pickle", lambda x: pickle.dumps(InsideAStorage(x))),
    ],
)
def test_a_pickle_that_names_anything_else_refuses_its_shard(configured, tmp_path, field, wrap):
    sound = pickled(torch.ones(16, 1, 2, 2), torch.ones(3, 32))
    samples = [sound, sound | {field: wrap(MakesAFolder(tmp_path / "ran"))}]
    with pytest.raises(DataError, match=r"shard-000000\.tar is refused.*sample 2.*posix\.mkdir"):
        clips_of(configured(samples, changes={"data.max_bad_rows": 5}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("value", [np.ones(2), torch.ones(2, dtype=torch.int64), torch.nn.Parameter(torch.ones(2))])
def test_harmless_names_are_not_on_the_list_either(value):
    with pytest.raises(UnsafePickleError, match="not on the allow-list"):
        load_tensors(pickle.dumps(value), "pickle")


def test_a_small_pickle_cannot_become_a_large_tensor():
    plain = zipfile.ZipFile(io.BytesIO(saved(torch.zeros(100_000))))
    with zipfile.ZipFile(deflated := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in plain.namelist():
            archive.writestr(name, plain.read(name))
    for data in (deflated.getvalue(), saved(torch.ones(1).expand(1 << 40))):
        with pytest.raises(BadRowError, match=r"compressed|larger than its storage"):
            load_tensors(data, "pth")


def test_cut_pickles_are_bad_rows():
    generator = random.Random(0)
    for data in (saved(torch.ones(5)), pickle.dumps(torch.ones(5))):
        for length in generator.sample(range(len(data) - 1), 30):
            with pytest.raises(BadRowError, match="damaged"):
                load_tensors(data[:length], "pth")


@pytest.mark.parametrize(
    ("sample", "problem"),
    [
        (own(torch.full((16, 1, 2, 2), torch.nan)), "NaN or infinite"),
        (own(text=torch.full((3, 32), torch.inf)), "NaN or infinite"),
        (own(torch.full((16, 1, 2, 2), 1001.0)), "magnitude 1,001"),
        (own(torch.ones(16, 3, 4, 4)), "12 tokens, more than data.max_length=10"),
        (own(torch.ones(4, 1, 2, 2)), "4 channels"),
        (own(torch.ones(16, 1, 3, 2)), "do not divide into patches"),
        (own(text=torch.ones(3, 5)), "text of 5 channels"),
        (own(text=torch.ones(513, 32)), "513 rows of text"),
        (own() | {"safetensors": b"nonsense"}, "damaged safetensors"),
        (own() | {"json": b"[1"}, "not a JSON object"),
        ({"json": json.dumps({"text": "a row of text"}).encode()}, "holds no latents"),
    ],
)
def test_bad_samples_follow_the_bad_row_policy(configured, sample, problem):
    with pytest.raises(DataError, match=f"sample 2: .*{problem}"):
        clips_of(configured([own(), sample], changes={"data.max_length": 10}))
    report = check(configured([own(), sample], changes={"data.max_length": 10, "data.max_bad_rows": 1})).data
    assert (report.sources[0].samples, report.sources[0].rows_refused, report.error) == (1, 1, None)


def test_a_flux_pack_counts_its_captions(configured):
    samples = [own(torch.ones(4, 1, 2, 4), torch.ones(8, 32))] * 4
    report = check(configured(samples, "flux", {"model.text_length": 8, "train.micro_batch_tokens": 20})).data
    assert (report.packs_per_step, report.largest_pack) == (2, 20)


def test_latents_of_other_encoders_are_reported(configured):
    described = json.dumps({"format": 1, "encoders": {"model.vae": "sha256:0"}}).encode()
    assert "other weights than this run's model.vae" in check(configured([own() | {"json": described}])).data.notices[0]


def test_cut_shards_and_raw_clips_are_explained(configured, tmp_path):
    shard = write_tar(tmp_path / "cut.tar", [own(), own()])
    shard.write_bytes(shard.read_bytes()[:5000])
    with pytest.raises(DataError, match=r"cut\.tar"):
        clips_of(configured(shard))
    with pytest.raises(DataError, match="bridge prepare"):
        clips_of(configured(Path(configured(shard).model.source).with_name("clips")))
