"""The one stream of packs that every rank follows, and its state after each step."""

from typing import Any

from bridge.data.packing import plan_packs
from bridge.data.stream.feed import STEPS_KEPT
from bridge.errors import CheckpointError
from bridge.models.bagel.data.batches import PlacedSample
from bridge.models.bagel.data.dataset import BagelDataset, Reader
from bridge.models.bagel.data.plans import cost
from bridge.training.versioned import require_format

STREAM_FORMAT = 1

type Packs = list[list[PlacedSample]]


class BagelStream:
    """The packs of a run whose data is indexed. Its state is each group's position and the packer's own state."""

    def __init__(self, dataset: BagelDataset) -> None:
        self._packs_per_step = dataset.config.train.batch_size
        self._readers = [Reader(group) for group in dataset.train]
        self._packer = dataset.packer(self._readers)
        self._start = self._state()
        self._step = 0
        self.states: dict[int, dict[str, Any]] = {}
        """The state after each of the latest steps, as JSON values."""

    def _state(self) -> dict[str, Any]:
        positions = [reader.position for reader in self._readers]
        return {"format": STREAM_FORMAT, "positions": positions, "packer": self._packer.state_dict()}

    def _are_positions(self, value: Any) -> bool:
        if not isinstance(value, list) or len(value) != len(self._readers):
            return False
        return all(type(position) is int and position >= 0 for position in value)

    def resume(self, step: int, state: dict[str, Any]) -> None:
        """Goes on from the state that was saved after a step."""
        require_format("The data state", state.get("format"), STREAM_FORMAT)
        if not self._are_positions(state.get("positions")):
            raise CheckpointError(f"The data state of step {step} is damaged. Move that checkpoint away.")
        self._packer.load_state_dict(state.get("packer", {}))
        for reader, position in zip(self._readers, state["positions"], strict=True):
            reader.position = position
        self._step = step

    def packs(self, step: int) -> Packs:
        """The packs of a step, counted from 1. Any step but the next is reached by packing all before it."""
        if step <= self._step:
            self.resume(0, self._start)
        while self._step < step:
            packs = [self._packer.next_placed() for _ in range(self._packs_per_step)]
            self._step += 1
            self.states[self._step] = self._state()
            self.states.pop(self._step - STEPS_KEPT, None)
        return packs


def validation_packs(dataset: BagelDataset) -> Packs:
    """Packs every validation row that fits, once, with no dropout and the same timesteps each time."""
    packer = dataset.packer(list(map(Reader, dataset.train)), dropout=False)
    samples = (group.sample(row) for group in dataset.validation for row in range(len(group.index)))
    placed = [packer.place(sample) for sample in samples if cost(sample) <= dataset.longest_sample]
    if not placed:
        return []
    (plan,) = plan_packs([sample["length"] for sample in placed], dataset.config.packing.limit, ranks=1)
    return [[placed[place] for place in pack] for pack in plan]
