"""Sampling with a cache, against the reference model run on the whole sequence as the packer lays it out."""

from functools import cache
from itertools import pairwise

import numpy as np
import pytest
import torch
from PIL import Image

from bridge.diffusion.autoencoder import ImageAutoencoder
from bridge.errors import ConfigError
from bridge.models.bagel import tiny
from bridge.models.bagel.config import BagelModelConfig
from bridge.models.bagel.data.batches import patchify
from bridge.models.bagel.data.energon import BagelSample
from bridge.models.bagel.data.packing import BagelPacker
from bridge.models.bagel.data.plans import entry
from bridge.models.bagel.reference import PlainBagel
from bridge.models.bagel.source import BagelSource
from bridge.training.export import generate
from bridge.training.sampling import Request


@pytest.fixture(scope="module")
def source():
    return BagelSource(BagelModelConfig(source=tiny.tiny_files() / "model"))


@pytest.fixture
def picture(tmp_path):
    """Of a size that sampling leaves alone."""
    Image.fromarray(values := np.random.RandomState(0).randint(0, 256, (16, 16, 3), np.uint8)).save(tmp_path / "in.png")
    return tmp_path / "in.png", torch.from_numpy(values).permute(2, 0, 1) / 127.5 - 1


@cache
def reference_of(source):
    return PlainBagel(source.architecture, cache(source.tensor))


def final_states(source, items, latents=(), levels=None):
    """`items` are (entry, ids or image) pairs."""
    texts, images = ([value for item, value in items if (item["type"] == "text") == wanted] for wanted in (True, False))
    plan = [item for item, _ in items]
    sample = BagelSample(image_tensor_list=images, text_ids_list=texts, sequence_plan=plan, num_tokens=0, metadata={})
    grids = {"vae_image_downsample": 4, "max_latent_size": 4, "vit_patch_size": 4, "max_num_patch_per_side": 4}
    packer = BagelPacker([iter(())], [1], [False], source.tokens.special, seed=0, **grids)
    reference = reference_of(source)
    return reference, reference.hidden_states(packer.collate([packer.place(sample)]), latents, levels)


def reference_reply(source, items, count):
    ids = []
    for _ in range(count):
        reference, hidden = final_states(source, [*items, (entry("text"), ids)])
        ids.append(int(reference.logits(hidden[-2])[: source.tokens.size].argmax()))
    return source.tokens.decode(ids)


def test_an_answer(source, picture, monkeypatch):
    monkeypatch.setattr("bridge.models.bagel.sampling._TEXT_AT_ONCE", 3)
    items = [(entry("text"), source.tokens.encode("Be brief")), (entry("vit_image"), picture[1])]
    expected = reference_reply(source, [*items, (entry("text"), source.tokens.encode("What?"))], 12)
    request = Request("What?", (picture[0],), max_new_tokens=12, options={"system": "Be brief"})
    assert generate(source.settings.source, [request]) == [expected]


def test_temperature_follows_the_seed(source):
    requests = [Request("A", max_new_tokens=12, temperature=1.0, seed=seed) for seed in (1, 1, 2)]
    first, again, other = generate(source.settings.source, requests)
    assert first == again != other


def limited(y, v, options, **axes):
    return y * (v.norm(**axes) / (y.norm(**axes) + 1e-8)).clamp(options.get("renorm_min", 0), 1)


@pytest.mark.parametrize(
    ("edits", "options"),
    [
        (False, {}),
        (False, {"think": True}),
        (True, {"text_guidance": 1}),
        (True, {"text_guidance": 9, "image_guidance": 4}),
        (True, {"text_guidance": 9, "image_guidance": 1, "renorm": "channel", "renorm_min": 0.9}),
        (True, {"text_guidance": 9, "image_guidance": 4, "renorm": "text_channel", "guidance_interval": (0.65, 0.9)}),
    ],
)
def test_an_image(tmp_path, source, picture, edits, options):
    vae, generator = ImageAutoencoder(source.vae_files), torch.Generator().manual_seed(3)
    prompt, shown, clean = [(entry("text"), source.tokens.encode("red"))], [], torch.zeros(0, 16)
    if edits:
        shown = [(entry("vae_image"), picture[1]), (entry("vit_image"), picture[1])]
        clean = patchify(vae.encode(picture[1][None], noise=torch.randn(1, 4, 8, 8, generator=generator))[0], 2)
    thoughts = [(entry("text"), source.tokens.encode(reference_reply(source, prompt, 3)))] * ("think" in options)

    def velocity(items, known, x, level):
        levels = torch.cat([torch.zeros(len(known), 1), torch.full((len(x), 1), level)])
        target = entry("vae_image", loss=True), torch.zeros(3, 8, 16)
        reference, hidden = final_states(source, [*items, target], torch.cat([known, x]), levels)
        return reference.velocity(hidden[-9:-1])

    a, b = options.get("text_guidance", 3), options.get("image_guidance", 1.5)
    x, (low, high) = torch.randn(8, 16, generator=generator), options.get("guidance_interval", (0.4, 1))
    for level, following in pairwise(3 * t / (1 + 2 * t) for t in (1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6, 0)):
        step = v = velocity(shown + prompt + thoughts, clean, x, level)
        if a > 1 and low < level <= high:
            no_text, no_image = velocity(shown, clean, x, level), velocity(prompt, clean[:0], x, level)
            g, axes = no_text + a * (v - no_text), {"dim": 1, "keepdim": True} if "renorm" in options else {}
            if options.get("renorm") == "text_channel":
                step = no_image + b * (limited(g, v, options, **axes) - no_image)
            else:
                step = limited(no_image + b * (g - no_image), v, options, **axes)
        x = x - (level - following) * step
    latents = torch.einsum("hwyxc->chywx", x.view(2, 4, 2, 2, 4)).reshape(1, 4, 4, 8)
    expected = ((vae.decode(latents)[0] / 2 + 0.5).clamp(0, 1) * 255).floor().permute(1, 2, 0).numpy()

    options = options | {"steps": 7, "height": 8}
    request = Request("red", picture[:edits], out=tmp_path / "out.png", max_new_tokens=3, seed=3, options=options)
    with Image.open(generate(source.settings.source, [request])[0]) as drawn:
        assert np.abs(np.asarray(drawn) - expected).max() <= 1
        assert (np.asarray(drawn) == expected).mean() > 0.98


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"options": {"steps": 3}}, "steps applies to drawing"),
        ({"out": "a.png", "options": {"width": 20}}, "multiples of 4 pixels, up to 16"),
        ({"out": "a.png", "options": {"height": 6}}, "height=6"),
        ({"out": "a.mp4"}, "should end in"),
    ],
)
def test_requests_that_cannot_be_met(tmp_path, source, fields, message):
    out = {"out": tmp_path / fields["out"]} if "out" in fields else {}
    with pytest.raises(ConfigError, match=message):
        generate(source.settings.source, [Request("red", **fields | out)])
