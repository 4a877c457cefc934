"""Writes sums/train.jsonl and sums/test.jsonl: small sums with their answers, and no worked replies.

The rows are generated from model-written templates. No pair of numbers is in both files, in either order.
"""

import json
import random
from itertools import combinations_with_replacement
from pathlib import Path

TEST_ROWS = 48
WORDINGS = ["Add {first} and {second}.", "Find the sum of {first} and {second}.", "Work out {first} + {second}."]


def row(first: int, second: int, chance: random.Random) -> str:
    prompt = chance.choice(WORDINGS).format(first=first, second=second)
    return json.dumps({"prompt": prompt, "answer": first + second}) + "\n"


def main() -> None:
    chance = random.Random(0)
    pairs = list(combinations_with_replacement(range(2, 22), 2))
    chance.shuffle(pairs)
    rows = [row(first, second, chance) for first, second in pairs]
    Path("sums").mkdir(exist_ok=True)
    Path("sums/test.jsonl").write_text("".join(rows[:TEST_ROWS]))
    Path("sums/train.jsonl").write_text("".join(rows[TEST_ROWS:]))


if __name__ == "__main__":
    main()
