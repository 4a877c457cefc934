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
COLOURS = ("red", "green", "blue", "yellow")
SHAPES = ("ellipse", "rectangle")
_LATENT_GRID = 4
_WEIGHT_SPREAD = 0.08
_ROWS = 24
_SIDES = (8, 12, 16, 24)


def new_autoencoder(widths: tuple[int, ...] = (8, 8), **settings: Any) -> Any:
    """A toy `AutoencoderKL`. Each width after the first halves the image."""
    from diffusers import AutoencoderKL

    levels = len(widths)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * levels, "up_block_types": ["UpDecoderBlock2D"] * levels}
    defaults = {"norm_num_groups": 4, "mid_block_add_attention": False, "scaling_factor": 0.8, "shift_factor": 0.1}
    return AutoencoderKL(block_out_channels=widths, **blocks | defaults | settings)


def write_configs(folder: Path, decoder: dict[str, Any], vit: dict[str, Any]) -> None:
    """Writes a tokenizer and the two configs. With an autoencoder, that is all that `model.init=random` needs."""
    from bridge.models.bagel.tokens import SPECIAL_TOKENS

    tokenizer = byte_tokenizer(tuple(SPECIAL_TOKENS.values()), eos_token="<|im_end|>", chat_template=None)
    tokenizer.save_pretrained(folder)
    (folder / "llm_config.json").write_text(json.dumps(decoder))
    (folder / "vit_config.json").write_text(json.dumps(vit))


def write_model(folder: Path, dtype: str = "float32") -> Path:
    """Writes a checkpoint in which no weight, norm or bias has its neutral value."""
    import torch

    from bridge.models.bagel.config import BagelModelConfig
    from bridge.models.bagel.exporting import write_weights
    from bridge.models.bagel.source import WEIGHTS_FILE, BagelSource
    from bridge.nn.seeding import generator_for

    write_configs(folder, DECODER, VIT)
    roughened(new_autoencoder).save_pretrained(folder / "vae")
    source = BagelSource(BagelModelConfig(source=str(folder), init="random", max_latent_size=_LATENT_GRID))

    def tensor(name: str) -> torch.Tensor:
        spread = _WEIGHT_SPREAD if name in source.parameter_shapes else 0.0  # the position tables are fixed
        return source.tensor(name) + spread * torch.randn(source.shapes[name], generator=generator_for(name))

    specs = {name: (shape, getattr(torch, dtype)) for name, shape in source.shapes.items()}
    write_weights(folder / WEIGHTS_FILE, specs, tensor)
    return folder


def picture(colour: str, shape: str, size: tuple[int, int] = (16, 16)) -> bytes:
    """A PNG of an ellipse or a rectangle on white."""
    from PIL import Image, ImageDraw

    image = Image.new("RGB", size, "white")
    draw_shape = getattr(ImageDraw.Draw(image), shape)
    draw_shape((1, 1, image.width - 2, image.height - 2), fill=colour)
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def write_data(folder: Path) -> None:
    """Writes captions, edits and conversations in the three official layouts."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    draw = random.Random(0)
    captions = []
    edits = []
    conversations = []
    (folder / "images").mkdir()
    for row in range(_ROWS):
        colours = draw.sample(COLOURS, 3)
        shape = draw.choice(SHAPES)
        size = (draw.choice(_SIDES), draw.choice(_SIDES))
        images = [picture(colour, shape, size) for colour in colours]
        wordings = {"short": colours[0], "long": f"A {colours[0]} {shape}"}
        captions.append({"image": images[0], "captions": json.dumps(wordings)})
        instructions = [[f"Make it {colour}", colour] for colour in colours[1:]]
        edits.append({"image_list": images, "instruction_list": instructions})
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
