"""Greedy replies to a batch of prompts: Bridge by both routes, and transformers one by one and in a padded batch."""

import argparse
import random
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import SMOLLM, isolated, word_problem


def in_bridge(model: str, questions: list[str], tokens: int, backend: str | None) -> tuple[float, list[str]]:
    from bridge.toys import write_rows
    from bridge.training.answering import for_rows, prepared_task
    from bridge.training.recipes import load_config
    from bridge.training.runtime.distributed import start_runtime
    from bridge.training.sampling import Sampling

    config = load_config("sft", {"model": {"source": model, "backend": backend, "precision": "fp32"}})
    with tempfile.TemporaryDirectory() as scratch:
        rows = Path(scratch, "prompts.jsonl")
        write_rows(rows, [{"prompt": question} for question in questions])
        task, _ = prepared_task(for_rows(config, rows, {}), as_prompts=True)
    with start_runtime(task.config) as runtime:
        with runtime.building():
            built, _ = task.build_model(runtime)
        started = time.perf_counter()
        results = task.answer(built, runtime, Sampling(tokens))
        return time.perf_counter() - started, [str(result.reply) for result in results]


def in_transformers(model: str, questions: list[str], tokens: int, batch_size: int) -> tuple[float, list[str]]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from bridge.training.runtime import hardware

    hardware.keep_freed_memory()
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, device_map=hardware.device_type())
    replies = []
    started = time.perf_counter()
    for start in range(0, len(questions), batch_size):
        chats = [[{"role": "user", "content": question}] for question in questions[start : start + batch_size]]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        output = loaded.generate(**inputs.to(loaded.device), max_new_tokens=tokens, do_sample=False)
        replies += tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return time.perf_counter() - started, replies


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=64, help="the most in a reply")
    options = parser.parse_args(arguments)
    generator = random.Random(0)
    job = options.model, [word_problem(generator)["question"] for _ in range(options.prompts)], options.tokens

    results = {
        "transformers, one by one": isolated(in_transformers, *job, 1),
        "transformers, one batch": isolated(in_transformers, *job, options.prompts),
        "Bridge": isolated(in_bridge, *job, None),
        "Bridge, model.backend=transformers": isolated(in_bridge, *job, "transformers"),
    }
    slowest, expected = results["transformers, one by one"]
    print(f"{'':<36}{'seconds':>9}{'speed':>8}{'equal replies':>15}")
    for name, (seconds, replies) in results.items():
        equal = sum(reply == wanted for reply, wanted in zip(replies, expected, strict=True))
        print(f"{name:<36}{seconds:>9.1f}{slowest / seconds:>7.1f}x{f'{equal} of {len(expected)}':>15}")


if __name__ == "__main__":
    main()
