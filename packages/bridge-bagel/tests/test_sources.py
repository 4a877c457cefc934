import json
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from bridge.diffusion.autoencoder import ImageAutoencoder
from bridge.errors import ModelError
from bridge.models.bagel import tiny
from bridge.models.bagel.config import BagelModelConfig
from bridge.models.bagel.costs import encoder_rates
from bridge.models.bagel.data.batches import patchify
from bridge.models.bagel.generating import load_model
from bridge.models.bagel.sampling import _attend
from bridge.models.bagel.source import BagelSource
from bridge.models.bagel.vae import find_vae
from bridge.models.bagel.weights import parameter_shapes
from bridge.models.language import tiny as language
from bridge.training.export import export, generate
from bridge.training.sampling import Request
from harness.bagel import tiny_config


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    text = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.SiglipConfig(vision_config=tiny.VIT, text_config=text)
    model = language.roughened(lambda: transformers.SiglipModel(config))
    model.save_pretrained(folder := tmp_path_factory.mktemp("siglip"))
    return folder, model.vision_model


@pytest.mark.parametrize(("model_type", "settings"), [("qwen2", {}), ("llama", {"tie_word_embeddings": True})])
def test_a_new_model_starts_from_the_decoder_in_both_experts(tmp_path, siglip, model_type, settings):
    decoder = language.write_model(tmp_path, model_type, vocab_size=258, **settings)
    source = BagelSource(BagelModelConfig(source=decoder, vit=siglip[0], vae=tiny.tiny_files() / "model"))
    original = transformers.AutoModelForCausalLM.from_pretrained(decoder).state_dict()
    assert source.tokens.special["end_of_image"] == 259 < source.architecture.decoder.vocab_size
    for name in (name for name in source.parameter_shapes if name.startswith("language_model")):
        tensor, own = source.tensor(name), name.removeprefix("language_model.").replace("_moe_gen", "")
        expected = original.get(own, torch.full_like(tensor, "norm" in name))
        assert torch.equal(tensor[: len(expected)], expected), name
    assert not source.tensor("llm2vae.weight").any()


@torch.no_grad()
def test_the_decoder_and_the_vit_compute_what_transformers_does(tmp_path, siglip):
    """Qwen3 has BAGEL's norms of queries and keys already."""
    decoder = language.write_model(tmp_path, "qwen3", head_dim=8)
    model = load_model(BagelSource(BagelModelConfig(source=decoder, vit=siglip[0], vae=tiny.tiny_files() / "model")))
    ids, image = torch.arange(20, 31), torch.randn(3, 16, 16)
    causal = [lambda *qkv: _attend(*qkv, causal=True)] * 3
    (hidden,) = model.backbone([model.embed_tokens(ids)], [torch.arange(len(ids))], causal)
    expected = transformers.AutoModelForCausalLM.from_pretrained(decoder)(ids[None]).logits[0]
    torch.testing.assert_close(hidden @ model.head.T, expected, rtol=1e-4, atol=1e-4)

    vit = siglip[1]
    x = vit.embeddings(image[None])
    for layer in vit.encoder.layers[:-1]:
        x = layer(x, None)
    ours = model.vit(patchify(image, 4), torch.arange(16), _attend)
    torch.testing.assert_close(ours, vit.post_layernorm(x)[0], rtol=1e-4, atol=1e-4)


def test_a_new_model_exports_as_a_checkpoint_without_its_sources(tmp_path, siglip, run):
    decoder = language.write_model(tmp_path / "decoder", "qwen2", vocab_size=258)
    sources = {"source": decoder, "vit": siglip[0], "vae": tiny.tiny_files() / "model/vae", "layers": 1}
    run(tiny_config(tmp_path / "run", {"model": sources, "train.steps": 1}))
    shutil.rmtree(decoder)
    export(tmp_path / "run", tmp_path / "export", precision="bf16")
    exported = BagelSource(BagelModelConfig(source=tmp_path / "export"))
    assert (exported.architecture.latent_grid, exported.architecture.vit.num_hidden_layers) == (64, 2)
    assert {tensor.dtype for tensor in load_file(tmp_path / "export/ema.safetensors").values()} == {torch.bfloat16}
    assert generate(tmp_path / "export", [Request("red", out=tmp_path / "red.png", options={"steps": 2})])


def test_the_released_sizes_give_the_released_parameter_count(tmp_path):
    decoder = {"vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
    vit = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
    decoder |= {"num_attention_heads": 28, "num_key_value_heads": 4}
    tiny.write_configs(tmp_path, decoder, vit | {"image_size": 980, "patch_size": 14})
    (tmp_path / "vae").mkdir()
    vae = {"_class_name": "AutoencoderKL", "latent_channels": 16, "block_out_channels": [128, 256, 512, 512]}
    (tmp_path / "vae/config.json").write_text(json.dumps(vae))
    shape = BagelSource(BagelModelConfig(source=tmp_path, init="random")).architecture
    assert (shape.vit.num_hidden_layers, shape.vit_grid, shape.slot_size, shape.slot_pixels) == (26, 70, 64, 16)
    assert sum(torch.Size(size).numel() for size in parameter_shapes(shape).values()) == pytest.approx(
        14.58e9, rel=0.002
    )


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("llm_config.json", {"intermediate_size": 32}, "has shape"),
        ("llm_config.json", {"num_hidden_layers": 1}, "does not explain"),
        ("llm_config.json", {"rope_scaling": {"type": "yarn"}}, "rope_type"),
        ("llm_config.json", {"vocab_size": 100}, "special tokens"),
        ("vit_config.json", {"rope": True}, "rope"),
        ("vae/config.json", {"latent_channels": 3}, "autoencoder that it was trained with"),
    ],
)
def test_a_checkpoint_that_disagrees_with_its_configs_is_refused(tmp_path, file, change, message):
    folder = shutil.copytree(tiny.tiny_files() / "model", tmp_path / "model")
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | change))
    with pytest.raises(ModelError, match=message):
        _ = BagelSource(BagelModelConfig(source=folder)).weights


class PlainAutoencoder:
    """The latent diffusion autoencoder under the names of `ae.safetensors`. Draws each weight when first used."""

    def __init__(self):
        self.weights = {}

    def _pair(self, name, *shape):
        if f"{name}.weight" not in self.weights:
            self.weights[f"{name}.weight"] = torch.randn(shape) / torch.Size(shape[1:]).numel() ** 0.5
            self.weights[f"{name}.bias"] = torch.randn(shape[0]) / 10
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    def conv(self, name, x, width, size=3, stride=1):
        return F.conv2d(x, *self._pair(name, width, x.shape[1], size, size), stride, size // 2 * (stride == 1))

    def norm(self, name, x):
        return F.group_norm(x, 32, *self._pair(name, x.shape[1]), 1e-6)

    def block(self, name, x, width):
        y = x
        for n in (1, 2):
            y = self.conv(f"{name}.conv{n}", F.silu(self.norm(f"{name}.norm{n}", y)), width)
        return y + (x if x.shape[1] == width else self.conv(f"{name}.nin_shortcut", x, width, 1))

    def middle(self, name, x):
        x = self.block(f"{name}.block_1", x, 64)
        q, k, v = (
            self.conv(f"{name}.attn_1.{r}", self.norm(f"{name}.attn_1.norm", x), 64, 1).flatten(2) for r in "qkv"
        )
        attended = (v @ (k.mT @ q / 8).softmax(1)).view(x.shape)
        return self.block(f"{name}.block_2", x + self.conv(f"{name}.attn_1.proj_out", attended, 64, 1), 64)

    def encode(self, image, noise):
        x = self.block("encoder.down.0.block.0", self.conv("encoder.conv_in", image, 32), 32)
        x = self.conv("encoder.down.0.downsample.conv", F.pad(x, (0, 1, 0, 1)), 32, stride=2)
        x = self.middle("encoder.mid", self.block("encoder.down.1.block.0", x, 64))
        mean, log_variance = self.conv("encoder.conv_out", F.silu(self.norm("encoder.norm_out", x)), 8).chunk(2, 1)
        return 0.3611 * (mean + (log_variance / 2).exp() * noise - 0.1159)

    def decode(self, latents):
        x = self.middle("decoder.mid", self.conv("decoder.conv_in", latents / 0.3611 + 0.1159, 64))
        for level, width in ((1, 64), (0, 32)):
            for n in (0, 1):
                x = self.block(f"decoder.up.{level}.block.{n}", x, width)
            x = self.conv("decoder.up.1.upsample.conv", F.interpolate(x, scale_factor=2), 64) if level else x
        return self.conv("decoder.conv_out", F.silu(self.norm("decoder.norm_out", x)), 3)


def test_the_official_autoencoder_file(tmp_path):
    torch.manual_seed(0)
    plain, image, noise = PlainAutoencoder(), torch.randn(1, 3, 8, 12), torch.randn(1, 4, 4, 6)
    decoded = plain.decode(latents := plain.encode(image, noise))
    folder = shutil.copytree(tiny.tiny_files() / "model", tmp_path / "model", ignore=shutil.ignore_patterns("vae"))
    save_file(plain.weights, folder / "ae.safetensors")
    source = BagelSource(BagelModelConfig(source=folder))
    for files in (source.vae_files, find_vae(str(folder / "ae.safetensors"), source.files)):
        vae = ImageAutoencoder(files)
        torch.testing.assert_close(vae.encode(image, noise=noise), latents, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(vae.decode(latents), decoded, rtol=1e-4, atol=1e-4)


def test_the_autoencoders_flops_are_those_that_torch_counts():
    vae = tiny.new_autoencoder((8, 16, 32), layers_per_block=2, mid_block_add_attention=True, use_quant_conv=False)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        vae.encode(torch.zeros(1, 3, 16, 24))
    rates = encoder_rates(vae.config, slot_pixels=8)
    assert 6 * rates["vae"] + 36 * rates["vae pairs"] == counter.get_total_flops()
