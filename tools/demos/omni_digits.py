"""Teaches SmolLM2-135M to name spoken digits through Whisper-tiny, and scores its replies.

    python -m demos.omni_digits RECORDINGS OUT [key=value ...]

RECORDINGS is a folder of the Free Spoken Digit Dataset (Zohar Jackson and contributors, CC BY-SA 4.0), whose
files are named DIGIT_SPEAKER_INDEX.wav. As its authors ask, indexes below 5 are kept for the test.
"""

import argparse
import time
from pathlib import Path

from bridge.models.language.tiny import CHATML, write_rows
from bridge.training.export import generate
from bridge.training.overrides import override, parse_overrides
from bridge.training.recipes import load_config
from bridge.training.sampling import Request
from bridge.training.train import train

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
SETTINGS = {
    "model": {"source": "HuggingFaceTB/SmolLM2-135M-Instruct", "audio": "openai/whisper-tiny", "compile": False},
    "lora.rank": 8,
    "train.epochs": 2,
    "optimizer": {"lr": 1e-3, "schedule": "linear", "warmup_steps": 5},
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    options = parser.parse_args(arguments)

    words = {file: WORDS[int(file.name[0])] for file in sorted(options.recordings.resolve().glob("*.wav"))}
    tests = [file for file in words if int(file.stem.rpartition("_")[2]) < 5]
    options.out.mkdir(parents=True, exist_ok=True)
    rows = [{"audio": str(file), "text": word} for file, word in words.items() if file not in tests]
    template = options.out / "chatml.jinja"
    template.write_text(CHATML)
    data = {"train": write_rows(options.out / "digits.jsonl", rows), "chat_template": template}
    config = load_config("omni", {**SETTINGS, "output": options.out / "run", "data": data})

    started = time.perf_counter()
    started_cpu = time.process_time()
    train(override(config, parse_overrides(options.overrides)))
    print(f"Trained in {time.perf_counter() - started:.0f} s, {time.process_time() - started_cpu:.0f} s of CPU time")
    replies = generate(options.out / "run", [Request("", audio=(file,), max_new_tokens=4) for file in tests])
    right = sum(reply.strip() == words[file] for file, reply in zip(tests, replies, strict=True))
    print(f"{right} of {len(tests)} test recordings named correctly ({right / len(tests):.1%})")


if __name__ == "__main__":
    main()
