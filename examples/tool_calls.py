"""Writes tools/train.jsonl, tools/validation.jsonl and tools/test.jsonl: requests, and the tool calls that they need.

The rows are generated from model-written templates. No request is in two of the files.
"""

import json
import random
from pathlib import Path

SIZES = {"train": 320, "validation": 32, "test": 64}
CITIES = ["Oslo", "Lima", "Cairo", "Perth", "Kyoto", "Porto", "Quito", "Dakar", "Hanoi", "Turin", "Leeds", "Accra"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
CHORES = ["tea", "pasta", "laundry", "bread", "rice", "eggs"]
CURRENCIES = {"euros": "EUR", "dollars": "USD", "yen": "JPY", "pounds": "GBP"}
PARAMETERS = {
    "forecast": {"city": "string", "day": "string"},
    "timer": {"minutes": "integer", "label": "string"},
    "convert": {"amount": "integer", "source": "string", "target": "string"},
}


def schema(name: str) -> dict[str, object]:
    properties = {parameter: {"type": kind} for parameter, kind in PARAMETERS[name].items()}
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


def request(name: str, chance: random.Random) -> tuple[str, dict[str, object]]:
    """What a user asks, and the arguments of the call."""
    if name == "forecast":
        arguments: dict[str, object] = {"city": chance.choice(CITIES), "day": chance.choice(DAYS)}
        wordings = ["Will it rain in {city} on {day}?", "How warm is {day} in {city}?", "{city} weather, {day}"]
        return chance.choice(wordings).format(**arguments), arguments
    if name == "timer":
        arguments = {"minutes": chance.randrange(2, 90), "label": chance.choice(CHORES)}
        wordings = ["Remind me of the {label} in {minutes} minutes.", "{minutes} minutes for the {label}, please."]
        return chance.choice(wordings).format(**arguments), arguments
    amount = chance.randrange(5, 500)
    source, target = chance.sample(sorted(CURRENCIES), 2)
    wording = chance.choice([f"What is {amount} {source} in {target}?", f"How many {target} for {amount} {source}?"])
    return wording, {"amount": amount, "source": CURRENCIES[source], "target": CURRENCIES[target]}


def main() -> None:
    chance = random.Random(0)
    rows: dict[str, object] = {}
    while len(rows) < sum(SIZES.values()):
        name, other = chance.sample(sorted(PARAMETERS), 2)
        asked, arguments = request(name, chance)
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        messages = [{"role": "user", "content": asked}, {"role": "assistant", "tool_calls": [call]}]
        rows[asked] = {"messages": messages, "tools": [schema(tool) for tool in sorted([name, other])]}

    shuffled = chance.sample(list(rows.values()), len(rows))
    Path("tools").mkdir(exist_ok=True)
    for split, size in SIZES.items():
        Path("tools", f"{split}.jsonl").write_text("".join(json.dumps(shuffled.pop()) + "\n" for _ in range(size)))


if __name__ == "__main__":
    main()
