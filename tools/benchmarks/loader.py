"""The samples a second that the loader decodes and collates, by its number of workers, while no model runs."""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.pictures import SMOLVLM, captioned_rows, media_task, write_photographs, write_video

ROWS_PER_STEP = {"image": 8, "video": 2}
SETTINGS: dict[str, dict[str, Any]] = {
    "image": {},
    "video": {"data.max_length": 4096, "model.processor_options": {"video_processor": {"max_pixels": 640 * 360}}},
}


def samples_per_second(task: Any, runtime: Any, workers: int, seconds: float) -> float:
    """Each worker's first step is left out."""
    from bridge.training.loader import BatchLoader

    task.config.data.workers = workers
    endless = 1 << 40
    with BatchLoader(task, runtime) as loader:
        loader.look_ahead(1, endless)
        for step in range(1, workers + 1):
            loader.take(step, endless)
        started = time.perf_counter()
        steps = 0
        while time.perf_counter() - started < seconds or steps % workers:
            steps += 1
            loader.take(workers + steps, endless)
        return float(steps * task.config.train.batch_size / (time.perf_counter() - started))


def main(arguments: list[str] | None = None) -> None:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image-model", default=SMOLVLM)
    parser.add_argument("--video-model", help="default: a toy with the processor of Qwen2.5-VL")
    parser.add_argument("--workers", type=int, nargs="+", default=[n for n in (1, 2, 4, 8, 16) if n <= cores])
    parser.add_argument("--seconds", type=float, default=5.0, help="for each measurement")
    options = parser.parse_args(arguments)

    from bridge.training.runtime.quiet import silence_libraries

    silence_libraries()
    from bridge.training.runtime.distributed import start_runtime
    from harness.image_text import write_image_text

    print(f"Samples/s on {cores} cores, by workers")
    print(" " * 12, *(f"{workers:>15}" for workers in options.workers))
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ["BRIDGE_CACHE"] = str(scratch / "cache")
        files = {"image": write_photographs(scratch / "photographs"), "video": [write_video(scratch / "pan.mp4")]}
        video_model = options.video_model or str(write_image_text(scratch / "qwen", "qwen2_5_vl"))
        models = {"image": options.image_model, "video": video_model}
        for kind, name in (("image", "photographs"), ("video", "videos")):
            rows = captioned_rows(scratch / f"{kind}.jsonl", kind, files[kind], max(len(files[kind]), 4))
            task = media_task(models[kind], rows, {"train.batch_size": ROWS_PER_STEP[kind], **SETTINGS[kind]})
            _ = task.dataset, task.summary()  # as at the start of a run, so that no worker has to
            with start_runtime(task.config) as runtime:
                rates = [samples_per_second(task, runtime, workers, options.seconds) for workers in options.workers]
            print(f"{name:<12}", *(f"{rate:>7,.1f} ({rate / rates[0]:.2f}x)" for rate in rates), flush=True)


if __name__ == "__main__":
    main()
