"""How fast the index is built: of text beside the tokenizer alone, of photographs, and of a source with a new shard."""

import argparse
import json
import os
import random
import tempfile
import time
from collections.abc import Callable
from itertools import batched, cycle, islice
from pathlib import Path
from typing import Any

from benchmarks.measuring import SMOLLM, process_memory, word_problem
from benchmarks.pictures import SMOLVLM, captioned_rows, media_task, write_photographs

TOKENIZER_BATCH = 1000
SHARD_ROWS = 10_000


type Timer = Callable[[Callable[[], object]], float]


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def core_seconds_of(work: Callable[[], object]) -> float:
    """Of this process and its workers together, which other programs on the machine hardly change."""
    started = sum(os.times()[:4])
    work()
    return sum(os.times()[:4]) - started


def write_lines(path: Path, lines: list[str], count: int) -> Path:
    with path.open("w") as file:
        file.writelines(f"{line}\n" for line in islice(cycle(lines), count))
    return path


def encoder_of(tokenizer: Any, source: Path) -> Any:
    from bridge.data.config import DataConfig
    from bridge.data.encoder import Encoder

    return Encoder(tokenizer, DataConfig(train=source, max_length=1 << 16), len(tokenizer), pairs=False)  # type: ignore[arg-type]


def indexing_seconds(timer: Timer, encoder: Any) -> float:
    from bridge.data.dataset import Dataset

    return timer(lambda: Dataset(encoder, seed=0))


def tokenizer_seconds(timer: Timer, tokenise: Callable[[list[str]], object], texts: list[str]) -> float:
    """On all cores, through the tokenizer's own threads."""

    def work() -> None:
        for some in batched(texts, TOKENIZER_BATCH):
            tokenise(list(some))

    os.environ["TOKENIZERS_PARALLELISM"] = "true"
    seconds = timer(work)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return seconds


def compare_with_tokenizer(timer: Timer, tokenizer: Any, lines: list[str], count: int, scratch: Path) -> None:
    """The tokenizer is given finished texts that are in memory, and its results are thrown away."""
    from bridge.data.config import ColumnsConfig
    from bridge.data.records import Chat, recognise

    records = [recognise(json.loads(line), ColumnsConfig())[0] for line in lines[:count]]
    chats = [record.messages for record in records if isinstance(record, Chat)]
    documents = ["\n".join(message["content"] for message in chat) for chat in chats]
    kinds = {
        "chats": (lines, [tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats]),
        "documents": ([json.dumps({"text": text}) for text in documents], documents),
    }
    print(f"{count:,} rows/s".ljust(20), "index", "tokenizer(texts)", "share", "encode_batch", "share", sep="  ")
    for kind, (rows, distinct_texts) in kinds.items():
        texts = list(islice(cycle(distinct_texts), count))
        index = indexing_seconds(timer, encoder_of(tokenizer, write_lines(scratch / f"{kind}.jsonl", rows, count)))
        called = tokenizer_seconds(timer, lambda some: tokenizer(some, add_special_tokens=False), texts)
        in_rust = tokenizer_seconds(timer, tokenizer.backend_tokenizer.encode_batch, texts)
        print(
            f"{kind:<20}{count / index:>7,.0f}{count / called:>18,.0f}{called / index:>7.0%}"
            f"{count / in_rust:>14,.0f}{in_rust / index:>7.0%}",
            flush=True,
        )


def add_a_shard(timer: Timer, tokenizer: Any, lines: list[str], count: int, scratch: Path) -> None:
    folder = scratch / "shards"
    folder.mkdir()
    for number, start in enumerate(range(0, count, SHARD_ROWS)):
        write_lines(folder / f"{number:04}.jsonl", lines, min(SHARD_ROWS, count - start))
    encoder = encoder_of(tokenizer, folder)
    first = indexing_seconds(timer, encoder)
    again = indexing_seconds(timer, encoder)
    write_lines(folder / "added.jsonl", lines, 5)
    added = indexing_seconds(timer, encoder)
    print(f"{count:,} rows: {first:.1f} s at first, {again:.2f} s again, {added:.2f} s with a shard of 5 more")
    print(f"Peak memory of this process: {process_memory() / 1e6:.0f} MB", flush=True)


def index_photographs(timer: Timer, model: str, count: int, scratch: Path) -> None:
    """Decoding is so much slower that it gets a twentieth of the rows."""
    photographs = write_photographs(scratch / "photographs")
    for name, rows, changes in (("headers", count, {}), ("decoded", count // 20, {"data.decode_media": True})):
        task = media_task(model, captioned_rows(scratch / f"{name}.jsonl", "image", photographs, rows), changes)
        seconds = indexing_seconds(timer, task.encoder_in_use)
        print(f"{rows:,} photographs, {name}: {rows / seconds:,.1f} a second", flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="some of text, shard and photographs; default: all")
    parser.add_argument("--data", type=Path, help="JSON Lines of chats to repeat; default: generated word problems")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--image-model", default=SMOLVLM)
    parser.add_argument("--rows", type=int, default=30_000, help="to compare with the tokenizer")
    parser.add_argument("--shard-rows", type=int, default=100_000, help="to add a shard to")
    parser.add_argument("--photographs", type=int, default=4000)
    parser.add_argument("--cpu-time", action="store_true", help="count seconds of one core, for a busy machine")
    options = parser.parse_args(arguments)
    timer = core_seconds_of if options.cpu_time else seconds_of
    parts = set(options.parts or ["text", "shard", "photographs"])
    if not parts <= {"text", "shard", "photographs"}:
        parser.error("the parts are text, shard and photographs")

    from bridge.training.runtime.quiet import silence_libraries

    silence_libraries()
    from transformers import AutoTokenizer

    generator = random.Random(0)
    generated = (json.dumps(word_problem(generator)) for _ in range(10_000))
    lines = [line for line in options.data.read_text().splitlines() if line] if options.data else list(generated)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    print(f"On {len(os.sched_getaffinity(0))} cores, by {'CPU time' if options.cpu_time else 'the clock'}")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ["BRIDGE_CACHE"] = str(scratch / "cache")
        if "text" in parts:
            compare_with_tokenizer(timer, tokenizer, lines, options.rows, scratch)
        if "shard" in parts:
            add_a_shard(timer, tokenizer, lines, options.shard_rows, scratch)
        if "photographs" in parts:
            index_photographs(timer, options.image_model, options.photographs, scratch)


if __name__ == "__main__":
    main()
