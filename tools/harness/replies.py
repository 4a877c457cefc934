"""Reading the replies that a run logged, and transformers' own to compare them with."""

import json
from pathlib import Path
from typing import Any

import torch


def read_samples(run: str | Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(run, "samples.jsonl").read_text().splitlines()]


def read_baseline(run: str | Path) -> dict[str, float]:
    return json.loads(Path(run, "baseline.json").read_text())


@torch.no_grad()
def plain_replies(model: Any, tokenizer: Any, chats: list[Any], max_new_tokens: int, **template: Any) -> list[str]:
    """Greedy, one chat at a time."""
    replies = []
    for chat in chats:
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", **template)
        output = model.generate(**inputs.to(model.device), max_new_tokens=max_new_tokens, do_sample=False)
        written = output[0, inputs["input_ids"].shape[1] :].tolist()
        replies.append(tokenizer.decode([token for token in written if token != tokenizer.eos_token_id]))
    return replies
