"""Generated photographs and videos, and a task that reads them."""

import json
import random
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTOGRAPHS = 100
VIDEO_SIZE = (640, 360)
VIDEO_FRAMES = 96


def _scene(width: int, height: int) -> Image.Image:
    """Smooth colours under some grain, which as a JPEG take about as many bytes as a photograph does."""
    generator = np.random.default_rng(0)
    coarse = Image.fromarray(generator.integers(0, 256, (height // 32, width // 32, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
    grain = generator.integers(-12, 13, (height, width, 1), np.int16)
    return Image.fromarray((smooth + grain).clip(0, 255).astype(np.uint8))


def write_photographs(folder: Path) -> list[Path]:
    """JPEGs of 1.7 megapixels on average, each of another size."""
    folder.mkdir()
    scene = _scene(2048, 2048)
    generator = random.Random(0)
    paths = [folder / f"{number}.jpg" for number in range(PHOTOGRAPHS)]
    for path in paths:
        longer = generator.randint(1000, 2000)
        shorter = round(longer * generator.choice([2 / 3, 3 / 4, 9 / 16, 1]))
        width, height = generator.choice([(longer, shorter), (longer, shorter), (shorter, longer)])
        scene.crop((0, 0, width, height)).save(path, quality=90)
    return paths


def write_video(path: Path) -> Path:
    """Four seconds of H.264 that pan over a scene."""
    import av

    width, height = VIDEO_SIZE
    scene = _scene(2 * width, height)
    with av.open(path, "w") as video:
        stream = video.add_stream("libx264", rate=24, width=width, height=height, options={"preset": "veryfast"})
        for number in range(VIDEO_FRAMES):
            frame = av.VideoFrame.from_image(scene.crop((4 * number, 0, 4 * number + width, height)))  # type: ignore[no-untyped-call]
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    return path


def captioned_rows(path: Path, kind: str, files: list[Path], count: int) -> Path:
    """The files repeat. Nothing that is read from one is remembered for its next row."""
    rows = ({kind: str(file), "text": f"Scene {number}."} for number, file in enumerate(islice(cycle(files), count)))
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def media_task(model: str, rows: Path, changes: dict[str, Any]) -> Any:
    """Of the `vlm` recipe, with a picture as one tile of 512 pixels."""
    from bridge.training.recipes import load_config
    from bridge.training.task import create_task

    options = {"do_image_splitting": False} if model == SMOLVLM else {}
    settings = {"model.source": model, "model.processor_options": options, "data.train": rows}
    return create_task(load_config("vlm", settings | changes))
