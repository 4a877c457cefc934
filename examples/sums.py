"""Writes sums/train.jsonl and sums/test.jsonl: small sums with their answers, and no worked replies.

The rows are generated from a model-written template. No sum is in both files, in either order.
"""

import json
import random
from itertools import combinations_with_replacement
from pathlib import Path

TEST_ROWS = 48


def row(first: int, second: int) -> str:
    prompt = f"What is {first} + {second}? Reply with the number alone."
    return json.dumps({"prompt": prompt, "answer": first + second}) + "\n"


def main() -> None:
    pairs = list(combinations_with_replacement(range(1, 21), 2))
    random.Random(0).shuffle(pairs)
    Path("sums").mkdir(exist_ok=True)
    Path("sums/test.jsonl").write_text("".join(row(*pair) for pair in pairs[:TEST_ROWS]))
    Path("sums/train.jsonl").write_text("".join(row(*pair) for pair in pairs[TEST_ROWS:]))


if __name__ == "__main__":
    main()
