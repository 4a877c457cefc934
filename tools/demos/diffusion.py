"""Moving squares: writes clips to train on, and scores whether a model's samples move as they were told to."""

import argparse
from itertools import cycle, product
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from bridge.data.media import probe_video, read_frames
from bridge.diffusion.pictures import write_sample
from bridge.diffusion.tiny import COLOURS, DIRECTIONS
from bridge.training.export import generate
from bridge.training.sampling import Request

SIDE = 32
FRAMES = 4
_SQUARE = 10  # pixels
_SPEED = 4  # pixels a frame
SAMPLES_PER_DIRECTION = 10
_FIRST_SEED = 1000
_BRIGHT = 128
_SHAPE_SHARE = 0.03, 0.3  # of a frame; the true square covers 0.1
_LEAST_TRAVEL = 0.2  # of a side; the true square travels 0.375


def draw_clip(direction: str, seed: int) -> NDArray[np.uint8]:
    """A square leaves from near the middle, and turns from yellow to red on its way."""
    generator = np.random.default_rng(seed)
    way = np.array(DIRECTIONS[direction])
    backwards = way * generator.integers(1, 4)
    sideways = way[::-1] * generator.integers(-5, 6)
    start = (SIDE - _SQUARE) // 2 - backwards + sideways
    clip = np.full((FRAMES, SIDE, SIDE, 3), 24, np.uint8)
    colours = np.linspace(COLOURS["yellow"], COLOURS["red"], FRAMES)
    for number, (frame, colour) in enumerate(zip(clip, colours, strict=True)):
        x, y = start + way * _SPEED * number
        frame[y : y + _SQUARE, x : x + _SQUARE] = colour
    return clip


def write_clips(folder: Path, count: int) -> None:
    for number, direction in zip(range(count), cycle(DIRECTIONS)):
        write_sample(torch.from_numpy(draw_clip(direction, number)), folder / f"{number:04d}.mp4", fps=4)
        (folder / f"{number:04d}.txt").write_text(f"moving {direction}")


def direction_of(frames: NDArray[np.uint8]) -> str | None:
    """Where the bright pixels' centre goes. None unless every frame has a shape and it moves clearly along one axis."""
    masks = frames.max(-1) > _BRIGHT
    if not all(_SHAPE_SHARE[0] < mask.mean() < _SHAPE_SHARE[1] for mask in masks):
        return None
    centres = np.array([np.argwhere(mask).mean(0) / mask.shape for mask in masks])[:, ::-1]
    for name, way in DIRECTIONS.items():
        along = np.diff(centres @ way)
        across = abs((centres[-1] - centres[0]) @ way[::-1])
        if (along > 0).all() and along.sum() > max(_LEAST_TRAVEL, 2 * across):
            return name
    return None


def write_sheet(clips: list[NDArray[np.uint8]], path: Path) -> None:
    """A column for each direction, with the first samples of each as rows of frames."""
    framed = (np.pad(clip, ((0, 0), (2, 2), (1, 1), (0, 0)), constant_values=255) for clip in clips)
    strips = [np.pad(np.hstack(clip), ((0, 0), (4, 4), (0, 0)), constant_values=255) for clip in framed]
    columns = [np.vstack(strips[start : start + 5]) for start in range(0, len(clips), SAMPLES_PER_DIRECTION)]
    Image.fromarray(np.hstack(columns).repeat(2, 0).repeat(2, 1)).save(path)


def score(run: str, folder: Path) -> None:
    cases = list(product(DIRECTIONS, range(SAMPLES_PER_DIRECTION)))
    requests = [
        Request(f"moving {direction}", out=folder / f"{direction}-{number}.mp4", seed=seed)
        for seed, (direction, number) in enumerate(cases, _FIRST_SEED)
    ]
    paths = map(Path, generate(run, requests))
    clips = [read_frames(path, range(probe_video(path).frames)) for path in paths]
    right = [direction for (direction, _), clip in zip(cases, clips, strict=True) if direction_of(clip) == direction]
    for direction in DIRECTIONS:
        print(f"{direction:<6}{right.count(direction):>3} of {SAMPLES_PER_DIRECTION}")
    print(f"{len(right)} of {len(cases)} samples move as prompted")
    write_sheet(clips, folder / "sheet.png")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    writing = commands.add_parser("clips")
    scoring = commands.add_parser("score")
    writing.add_argument("folder", type=Path)
    writing.add_argument("--count", type=int, default=96)
    scoring.add_argument("run")
    scoring.add_argument("folder", type=Path, help="for the samples")
    options = parser.parse_args(arguments)
    if options.command == "clips":
        write_clips(options.folder, options.count)
    else:
        score(options.run, options.folder)


if __name__ == "__main__":
    main()
