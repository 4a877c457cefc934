from pathlib import Path

import transformers
import yaml
from PIL import Image

from bridge.models.bagel import tiny
from bridge.models.bagel.config import BagelConfig
from harness.docs import blocks, run_page

PAGE = "docs/bagel.md"


def test_the_commands_of_the_manual(tmp_path, monkeypatch, toy_model, capfd):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for colour in tiny.COLOURS:
        Path(f"photos/{colour}.png").write_bytes(tiny.picture(colour, "ellipse"))
        Path(f"photos/{colour}.txt").write_text(colour)
    transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**tiny.VIT)).save_pretrained("siglip")
    model = tiny.tiny_files() / "model"
    toys = {
        "ByteDance-Seed/BAGEL-7B-MoT": f"{model} packing.expected_tokens=64",
        "HuggingFaceTB/SmolLM2-135M-Instruct": f"{toy_model()} packing.expected_tokens=64 model.max_latent_size=4",
        "google/siglip-base-patch16-224": "siglip",
        "stabilityai/sd-vae-ft-mse": model,
        "train.steps=500": "train.steps=1",
        "train bagel-tiny": "train bagel-tiny train.steps=1",
        " --out ": " steps=3 --out ",
    }
    run_page(PAGE, toys, capture=capfd)
    assert run_page("docs/bagel-reference.md", skip=("bridge verify", "PYTHONPATH")) == 1
    assert Image.open("night.png").size == (16, 16)
    assert list(Path("photo-shards").glob("*.tar"))
    (mixture,) = blocks(PAGE, "yaml")
    assert [group.mandatory for group in BagelConfig(**yaml.safe_load(mixture)).data.groups()] == [True, False, True]
