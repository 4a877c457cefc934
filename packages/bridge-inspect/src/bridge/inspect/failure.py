"""`non-finite.json`: where a step's first NaN or infinity arose. The trace writes it, and the report shows it."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from bridge.errors import CheckpointError, some_of
from bridge.training.versioned import read_versioned, write_versioned

FILE = "non-finite.json"
FAILURE_FORMAT = 1
_ROWS_IN_A_MESSAGE = 20


class NonFiniteOrigin(BaseModel):
    """The module, pass and rows in which a step's first NaN or infinity appeared."""

    step: int
    rank: int
    module: str
    """Its path, in which layers count from 0. Empty for the output layer and the loss."""
    layer: str | None = None
    """The same module's name in `statistics.jsonl`, if the run logs statistics."""
    direction: Literal["forward", "backward"] | None
    """None if every module was finite, and only a sum overflowed. `module` then has the largest gradient."""
    rows: list[str]
    weights: list[str] = []
    """Those of the module that are not finite."""
    has_rows_of_other_ranks: bool = False
    largest_gradient: str | None = None

    @property
    def place(self) -> str:
        return self.module or "the output layer or the loss"

    def describe(self) -> str:
        """The sentences that tell a user where to look."""
        rows = some_of(self.rows, _ROWS_IN_A_MESSAGE) or "none"
        if self.direction is None:
            return (
                f"In a replay every module was finite. The largest gradient, {self.largest_gradient}, "
                f"is in {self.place} on rank {self.rank}, whose rows are: {rows}."
            )
        sentences = [
            f"The first non-finite value arose in {self.place}, in the {self.direction} pass on rank {self.rank}."
        ]
        if self.weights:
            sentences.append(f"These weights are not finite: {some_of(self.weights)}.")
        if self.has_rows_of_other_ranks:
            sentences.append("These experts also get tokens from the rows of other ranks.")
        sentences.append(f"The rows of that micro-batch: {rows}.")
        return " ".join(sentences)

    def write(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        write_versioned(path, FAILURE_FORMAT, self.model_dump())

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate(read_versioned(path, FAILURE_FORMAT))
        except ValidationError:
            raise CheckpointError(f"{path} is damaged. Remove it.") from None
