"""Saves the packer's state as plain values and tensors, and checks a state that is loaded."""

import random
from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict

import numpy as np
import torch
from pydantic import NonNegativeInt, TypeAdapter, ValidationError
from torch import Tensor

from bridge.errors import CheckpointError
from bridge.models.bagel.data.batches import PlacedSample
from bridge.models.bagel.data.energon import BagelSample
from bridge.models.bagel.data.plans import plan_problem
from bridge.training.versioned import require_format

STATE_FORMAT = 1


class PackerStateError(CheckpointError, ValueError):
    """What was given to `load_state_dict` is no state of this packer."""


class _Sample(TypedDict):
    image_tensor_list: list[Any]
    text_ids_list: list[list[int]]
    sequence_plan: list[dict[str, Any]]
    num_tokens: NonNegativeInt
    metadata: dict[str, Any]


class Status(TypedDict):
    """The open batch."""

    samples: list[PlacedSample]
    fill: NonNegativeInt


class State(TypedDict):
    """All that a packer needs to go on where it was."""

    format: int
    status: Status
    source_ids: list[dict[str, Any]]
    buffer: list[Any]
    carried: Any
    counts: dict[Literal["drawn", "packed", "oversize", "lost"], NonNegativeInt]
    python_rng: Any
    numpy_rng: Any
    torch_rng: NotRequired[Any]


_SAMPLE = TypeAdapter(_Sample)
_STATE = TypeAdapter(State)


def checkpoint_safe_value(value: object) -> object:
    """A copy made only of the types that `torch.load(weights_only=True)` accepts. Anything else is a `TypeError`."""
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, Tensor):
        return value.detach().as_subclass(Tensor).to("cpu", copy=True)
    if isinstance(value, Mapping):
        return {checkpoint_safe_value(key): checkpoint_safe_value(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        items = [item if type(item) is int else checkpoint_safe_value(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.from_numpy(value.copy())
    raise TypeError(f"a {type(value).__name__} cannot go into a checkpoint; use plain values and tensors")


def serialize_buffered_sample(sample: BagelSample) -> dict[str, object]:
    """What the packer reads of a sample. Energon's own fields stay out: unpickling its paths opens storage."""
    fields = {name: getattr(sample, name) for name in _Sample.__annotations__}
    fields["metadata"] = {key: value for key, value in sample.metadata.items() if key in ("dataset_group", "source")}
    return {name: checkpoint_safe_value(value) for name, value in fields.items()}


def _checked[T](kind: TypeAdapter[T], value: object, what: str) -> T:
    try:
        return kind.validate_python(checkpoint_safe_value(value), strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        raise PackerStateError(f"{what} is damaged at [{'.'.join(map(str, first['loc']))}]: {first['msg']}.") from None
    except TypeError as error:
        raise PackerStateError(f"{what} is damaged: {error}.") from None


def restore_buffered_sample(state: object) -> BagelSample:
    """The inverse of `serialize_buffered_sample`, for a value that has been checked to be one of its results."""
    sample = BagelSample(**_checked(_SAMPLE, state, "A buffered sample"))
    problem = plan_problem(sample)
    if problem:
        raise PackerStateError(f"A buffered sample is damaged: it {problem}.")
    return sample


def checked_state(state: object) -> State:
    """A safe copy of a packer's state. Raises `PackerStateError` if it is damaged."""
    if isinstance(state, Mapping):
        require_format("The packer's state", state.get("format", STATE_FORMAT), STATE_FORMAT, PackerStateError)
    checked = _checked(_STATE, state, "The packer's state")
    if checked["status"]["fill"] != sum(sample["length"] for sample in checked["status"]["samples"]):
        raise PackerStateError("The packer's state is damaged: the open batch does not add up.")
    return checked


class Generators:
    """A packer's random generators: the process's own, or with a seed private ones that give the same streams."""

    def __init__(self, seed: int | None) -> None:
        self.is_private = seed is not None
        self.python: Any = random.Random(seed) if self.is_private else random
        self.numpy: Any = np.random.RandomState(seed) if self.is_private else np.random

    def state(self) -> dict[str, Any]:
        name, keys, *rest = self.numpy.get_state()
        state = {"python_rng": self.python.getstate(), "numpy_rng": (name, keys.tolist(), *rest)}
        return state if self.is_private else state | {"torch_rng": torch.get_rng_state()}

    def restore(self, state: Mapping[str, Any]) -> None:
        if self.is_private == ("torch_rng" in state):
            raise PackerStateError("The state and this packer disagree on `seed`: one has private generators.")
        # Spare ones go first, so that a damaged state changes nothing.
        spare = random.Random(), np.random.RandomState(), torch.Generator()
        for python, numpy, tensors in (spare, (self.python, self.numpy, torch.default_generator)):
            try:
                version, words, gauss = state["python_rng"]
                python.setstate((version, tuple(words), gauss))  # JSON has no tuples
                numpy.set_state(tuple(state["numpy_rng"]))
                if not self.is_private:
                    tensors.set_state(state["torch_rng"])
            except (TypeError, ValueError, IndexError, OverflowError, RuntimeError) as error:
                raise PackerStateError(f"The packer's state holds a damaged generator: {error}.") from None
