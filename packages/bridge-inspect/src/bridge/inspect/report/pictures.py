"""The pictures and clips in a run's `previews` folder, made small enough to put inside the page."""

import base64
import io
import re
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageSequence

from bridge.inspect.report.run import LoggedRun

MAX_PROMPTS = 16
MAX_STEPS = 6
MAX_SIDE = 384
_NAME = re.compile(r"step-(\d+)-(\d+)\.(?:png|gif)")


@dataclass
class Thumbnail:
    """One preview, as an image to embed."""

    step: int
    data_uri: str | None
    """None if the file cannot be decoded, as while it is being written."""


@dataclass
class Strip:
    """One prompt's pictures, as one run went on."""

    run: LoggedRun
    pictures: list[Thumbnail]


def _data_uri(path: Path) -> str | None:
    encoded = io.BytesIO()
    try:
        with Image.open(path, formats=["PNG", "GIF"]) as image:
            frames = []
            for frame in ImageSequence.Iterator(image):
                small = frame.convert("RGB")
                small.thumbnail((MAX_SIDE, MAX_SIDE))
                frames.append(small)
            duration = image.info.get("duration", 0)
        frames[0].save(encoded, "WEBP", save_all=True, append_images=frames[1:], duration=duration, quality=90)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None
    return f"data:image/webp;base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _evenly_spaced(steps: list[int]) -> list[int]:
    """The first and the last are among them."""
    gap = (len(steps) - 1) / (MAX_STEPS - 1)
    return sorted({steps[round(place * gap)] for place in range(MAX_STEPS)})


def _files(run: LoggedRun) -> dict[int, dict[int, Path]]:
    """By the prompt's number, then by step."""
    files: dict[int, dict[int, Path]] = {}
    for path in run.folder.path.glob("previews/step-*"):
        match = _NAME.fullmatch(path.name)
        if match is None:
            continue
        step, number = map(int, match.groups())
        # A run that was resumed from an earlier checkpoint has not got to its later pictures again.
        if step <= run.last_step:
            files.setdefault(number, {})[step] = path
    return files


def _prompt(run: LoggedRun, number: int) -> str:
    prompts = run.settings.get("train.preview")
    is_listed = isinstance(prompts, list) and 1 <= number <= len(prompts)
    return str(run.settings["train.preview"][number - 1]) if is_listed else f"Preview {number}"


def galleries(runs: list[LoggedRun]) -> dict[str, list[Strip]]:
    """Each preview prompt's pictures, with a strip for each run."""
    strips: dict[str, list[Strip]] = {}
    for run in runs:
        files = _files(run)
        for number in sorted(files)[:MAX_PROMPTS]:
            steps = _evenly_spaced(sorted(files[number]))
            pictures = [Thumbnail(step, _data_uri(files[number][step])) for step in steps]
            strips.setdefault(_prompt(run, number), []).append(Strip(run, pictures))
    return strips
