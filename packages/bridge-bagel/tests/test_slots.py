"""No image is encoded twice, on one rank or across tensor-parallel ones."""

from types import SimpleNamespace

import pytest
import torch

from bridge.diffusion.autoencoder import ImageAutoencoder
from bridge.diffusion.components import Component
from bridge.models.bagel import steps, tiny
from bridge.models.bagel.data.batches import patchify
from bridge.models.bagel.nn.pack import TokenShare
from bridge.models.bagel.vae import encode_slots


@pytest.mark.parametrize(("ranks", "encoded_by_rank"), [(1, [3]), (2, [2, 2])])
def test_each_rank_gets_its_slots_from_the_fewest_images(tmp_path, ranks, encoded_by_rank):
    tiny.new_autoencoder().save_pretrained(tmp_path)
    vae = ImageAutoencoder(Component(str(tmp_path), key="model.vae"))
    shape = SimpleNamespace(latent_patch_size=2, slot_pixels=2 * vae.stride, slot_size=4 * vae.channels)
    first, edited, last = torch.rand(3, 3, 8, 12)
    images = [first, edited, edited.clone(), last]  # an edit's result is the next edit's input
    noise = [torch.randn(vae.channels, 8 // vae.stride, 12 // vae.stride) for _ in images]
    expected = torch.cat([patchify(latents, 2) for latents in vae.encode(torch.stack(images), torch.stack(noise))])

    encoded = []
    vae.model.encoder.register_forward_pre_hook(lambda module, inputs: encoded.append(len(inputs[0])))
    for rank in range(ranks):
        share = TokenShare(rank, ranks)
        own_images = steps._own_images(steps.BagelInputs({}, images, noise, expected), share, shape)
        torch.testing.assert_close(share.own(encode_slots(vae, own_images, noise, shape)), share.own(expected))
    assert encoded == encoded_by_rank
