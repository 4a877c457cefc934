"""A toy BAGEL checkpoint and pictures of coloured shapes, made on the spot, for the tiny recipe and for tests."""

import io
import json
import random
from pathlib import Path
from typing import Any

from bridge.toys import byte_tokenizer, cached_folder, roughened, write_rows

DECODER = {
    "vocab_size": 264,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}
VIT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}
COLOURS, SHAPES = ("red", "green", "blue", "yellow"), ("ellipse", "rectangle")
_LATENT_GRID, _WEIGHT_SPREAD = 4, 0.08
_ROWS, _SIDES = 24, (8, 12, 16, 24)


def new_autoencoder(widths: tuple[int, ...] = (8, 8), **settings: Any) -> Any:
    """Each width after the first halves the image."""
    from diffusers import AutoencoderKL

    blocks = {
        f"{way.lower()}_block_types": [f"{way}{part}Block2D"] * len(widths)
        for way, part in (("Down", "Encoder"), ("Up", "Decoder"))
    }
    defaults = {"norm_num_groups": 4, "mid_block_add_attention": False, "scaling_factor": 0.8, "shift_factor": 0.1}
    return AutoencoderKL(block_out_channels=widths, **blocks | defaults | settings)


def write_configs(folder: Path, decoder: dict[str, Any], vit: dict[str, Any]) -> None:
    """With an autoencoder, all that `model.init=random` needs."""
    from bridge.models.bagel.tokens import SPECIAL_TOKENS

    byte_tokenizer(tuple(SPECIAL_TOKENS.values()), eos_token="<|im_end|>", chat_template=None).save_pretrained(folder)
    (folder / "llm_config.json").write_text(json.dumps(decoder))
    (folder / "vit_config.json").write_text(json.dumps(vit))


def write_model(folder: Path, dtype: str = "float32") -> Path:
    """A checkpoint in which no weight, norm or bias has its neutral value."""
    import torch

    from bridge.models.bagel.config import BagelModelConfig
    from bridge.models.bagel.exporting import write_weights
    from bridge.models.bagel.source import WEIGHTS_FILE, BagelSource
    from bridge.nn.seeding import generator_for

    write_configs(folder, DECODER, VIT)
    roughened(new_autoencoder).save_pretrained(folder / "vae")
    source = BagelSource(BagelModelConfig(source=str(folder), init="random", max_latent_size=_LATENT_GRID))

    def tensor(name: str) -> torch.Tensor:
        spread = _WEIGHT_SPREAD * (name in source.parameter_shapes)
        return source.tensor(name) + spread * torch.randn(source.shapes[name], generator=generator_for(name))

    write_weights(
        folder / WEIGHTS_FILE, {n: (shape, getattr(torch, dtype)) for n, shape in source.shapes.items()}, tensor
    )
    return folder


def picture(colour: str, shape: str, size: tuple[int, int] = (16, 16)) -> bytes:
    from PIL import Image, ImageDraw

    image, file = Image.new("RGB", size, "white"), io.BytesIO()
    getattr(ImageDraw.Draw(image), shape)((1, 1, size[0] - 2, size[1] - 2), fill=colour)
    image.save(file, "PNG")
    return file.getvalue()


def write_data(folder: Path) -> None:
    """The three official layouts."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    draw = random.Random(0)
    captions, edits, conversations = [], [], []
    (folder / "images").mkdir()
    for row in range(_ROWS):
        colours, shape, size = draw.sample(COLOURS, 3), draw.choice(SHAPES), (draw.choice(_SIDES), draw.choice(_SIDES))
        images = [picture(colour, shape, size) for colour in colours]
        wordings = {"short": colours[0], "long": f"A {colours[0]} {shape}"}
        captions.append({"image": images[0], "captions": json.dumps(wordings)})
        edits.append({"image_list": images, "instruction_list": [[f"Make it {c}", c] for c in colours[1:]]})
        (folder / "images" / f"{row}.png").write_bytes(images[0])
        turns = [{"from": "human", "value": "<image>\nWhat is it?"}, {"from": "gpt", "value": wordings["long"]}]
        conversations.append({"image": f"images/{row}.png", "conversations": turns})
    pq.write_table(pa.Table.from_pylist(captions), folder / "captions.parquet", row_group_size=8)
    pq.write_table(pa.Table.from_pylist(edits), folder / "edits.parquet", row_group_size=8)
    write_rows(folder / "conversations.jsonl", conversations)


def tiny_files() -> Path:
    """A folder in the cache with `model`, `captions.parquet`, `edits.parquet`, `conversations.jsonl` and `images`."""

    def write(folder: Path) -> None:
        write_model(folder / "model")
        write_data(folder)

    return cached_folder("bagel-tiny-1", write)
