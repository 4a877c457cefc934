"""The compiled encoders, against diffusers' own."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch._subclasses import FakeTensorMode

from bridge.diffusion import autoencoder, tiny
from bridge.diffusion.components import Component
from bridge.errors import ConfigError
from bridge.nn.compiling import compiled_kernels
from harness.compiling import really_compiled


def opened(model, folder):
    model.save_pretrained(folder)
    return autoencoder.open_autoencoder(Component(str(folder), key="model.vae"))


@pytest.mark.slow
@pytest.mark.parametrize(("make", "frames"), [(tiny.image_autoencoder, 1), (lambda: tiny.wan_pipeline().vae, 5)])
def test_a_compiled_encoder_gives_the_same_latents_at_any_size(make, frames, tmp_path):
    vae = opened(make(), tmp_path)
    clips = [torch.rand(3, frames, rows * vae.stride, columns * vae.stride) for rows, columns in [(4, 6), (7, 5)]]
    expected = [vae.encode_clip(clip) for clip in clips]
    vae.compile_encoder()
    graphs = []
    for clip, latents in zip(clips, expected, strict=True):
        with really_compiled():
            torch.testing.assert_close(vae.encode_clip(clip), latents, atol=1e-4, rtol=1e-4)
        graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[0] == graphs[1]


def test_a_wrong_kernel_stops_the_run_and_names_its_key(tmp_path, monkeypatch):
    def miscompile(blocks):
        blocks[0].register_forward_hook(lambda module, inputs, output: output.flip(1))

    monkeypatch.setattr(autoencoder, "compile_blocks", miscompile)
    with pytest.raises(ConfigError, match=r"compiled autoencoder differs .* model\.compile=false"):
        opened(tiny.image_autoencoder(), tmp_path).compile_encoder()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_on_cuda_tensors_it_is_compiled_once_and_the_host_does_not_wait(is_compiled, tmp_path, monkeypatch):
    """A fake tensor has no values for the host to read, and refuses to meet a tensor of another device."""
    vae = opened(tiny.image_autoencoder(), tmp_path)
    model = vae.model
    compiled = []
    monkeypatch.setattr(autoencoder, "compile_blocks", compiled.append)
    monkeypatch.setattr(autoencoder, "require_agreement", lambda *_: None)
    monkeypatch.setattr(autoencoder, "send", lambda tensor, device: torch.empty(tensor.shape, device=device))
    monkeypatch.setattr(autoencoder, "small_inputs", lambda device, dtype, shape: [torch.empty(shape, device=device)])
    vae.device = torch.device("cuda")
    with FakeTensorMode(allow_non_fake_inputs=True), compiled_kernels(is_compiled):
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False):
                module._parameters[name] = torch.empty(weight.shape, device="cuda")
        for _ in range(2):
            assert vae.encode(torch.empty(1, 3, 32, 32)).is_cuda
    assert len(compiled) == is_compiled
