"""The one stream of packs that every rank follows, and its state after each step."""

from typing import Any

from bridge.data.packing import plan_packs
from bridge.data.stream.feed import STEPS_KEPT
from bridge.errors import CheckpointError
from bridge.models.bagel.data.batches import PlacedSample
from bridge.models.bagel.data.dataset import Dataset, Reader
from bridge.models.bagel.data.plans import cost
from bridge.training.versioned import require_format

STREAM_FORMAT = 1

type Packs = list[list[PlacedSample]]


class Stream:
    def __init__(self, dataset: Dataset) -> None:
        self._packs_per_step = dataset.config.train.batch_size
        self._readers = [Reader(group) for group in dataset.train]
        self._packer = dataset.packer(self._readers)
        self._start = self._state()
        self._step = 0
        self.states: dict[int, dict[str, Any]] = {}
        """JSON values, after each of the latest steps."""

    def _state(self) -> dict[str, Any]:
        positions = [reader.position for reader in self._readers]
        return {"format": STREAM_FORMAT, "positions": positions, "packer": self._packer.state_dict()}

    def resume(self, step: int, state: dict[str, Any]) -> None:
        require_format("The data state", state.get("format"), STREAM_FORMAT)
        match state.get("positions"):
            case list(positions) if [type(p) for p in positions] == [int] * len(self._readers) and min(positions) >= 0:
                self._packer.load_state_dict(state.get("packer", {}))
            case _:
                raise CheckpointError(f"The data state of step {step} is damaged. Move that checkpoint away.")
        for reader, position in zip(self._readers, positions, strict=True):
            reader.position = position
        self._step = step

    def packs(self, step: int) -> Packs:
        """Of a step counted from 1. Any but the next one is reached by walking there."""
        if step <= self._step:
            self.resume(0, self._start)
        while self._step < step:
            packs = [self._packer.next_placed() for _ in range(self._packs_per_step)]
            self._step += 1
            self.states[self._step] = self._state()
            self.states.pop(self._step - STEPS_KEPT, None)
        return packs


def validation_packs(dataset: Dataset) -> Packs:
    """Every row that fits, once, with nothing dropped and the same timesteps each time."""
    packer = dataset.packer(list(map(Reader, dataset.train)), dropout=False)
    samples = (group.sample(row) for group in dataset.validation for row in range(len(group.index)))
    placed = [packer.place(sample) for sample in samples if cost(sample) <= dataset.longest_sample]
    plan = plan_packs([sample["length"] for sample in placed], dataset.config.packing.limit, 1)[0] if placed else []
    return [[placed[place] for place in pack] for pack in plan]
