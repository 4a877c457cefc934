"""What an index keeps of a row beside its tokens, for runs that score the model's own replies."""

import json
from dataclasses import dataclass, field
from typing import Any, Self

from bridge.data.messages import Message


@dataclass(frozen=True)
class Details:
    prompt: list[Message]
    tools: list[dict[str, Any]] | None
    reply: Message | None
    """What the model should answer, if the row says."""
    columns: dict[str, Any]
    """The row's other columns."""
    has_text_prompt: bool
    """The row gave its prompt as text, and not as messages."""
    labels: list[bool] = field(default_factory=list)
    """For KTO: whether each of the row's replies is wanted."""

    def as_json(self) -> bytes:
        return json.dumps(vars(self)).encode()

    @classmethod
    def from_json(cls, stored: bytes) -> Self:
        return cls(**json.loads(stored))
