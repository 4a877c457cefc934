"""From streams to steps, and the state after each step for its checkpoint."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from threading import Lock
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from pydantic import TypeAdapter, ValidationError

from bridge.data.stream.samples import Ledger, SampleStream, StreamPlace
from bridge.errors import CheckpointError

if TYPE_CHECKING:
    import torch.distributed as dist

STREAM_FORMAT = 1
STEPS_KEPT = 64
"""A step is saved when the loader is up to 32 steps further."""
_PATIENCE_SECONDS = 60.0
_PATIENCE_AFTER_ERROR_SECONDS = 2.0
_PLACES = TypeAdapter(list[StreamPlace])


class Packer(Protocol):
    """Something between the streams and the steps that holds samples of its own."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class AfterStep(NamedTuple):
    places: list[StreamPlace]
    packer: dict[str, Any] | None
    bad_rows: int
    notes: list[str]


def _fits(place: StreamPlace, stream: SampleStream[Any]) -> bool:
    readers = stream.schedule.readers
    if not len(place.cursors) == len(place.bad_counts) == len(readers):
        return False
    pairs = list(zip(place.cursors, readers, strict=True))
    begun_fits = all(cursor.slices_begun <= len(reader.own) for cursor, reader in pairs)
    return begun_fits and all(number in reader.own for cursor, reader in pairs for number, _ in cursor.open_slices)


class Feed[D]:
    """`draw` takes one step's samples from `streams`."""

    def __init__(
        self, streams: list[SampleStream[Any]], ledger: Ledger, draw: Callable[[], D], packer: Packer | None = None
    ) -> None:
        self._streams = streams
        self._ledger = ledger
        self._draw = draw
        self._packer = packer
        self._step = 0
        self._drawing = Lock()
        self._failure: Exception | None = None
        self._beginning = self._after_step()
        self.after = {0: self._beginning}
        """Of the latest steps."""

    def _after_step(self) -> AfterStep:
        notes = self._ledger.take_notes()
        packer = self._packer.state_dict() if self._packer else None
        return AfterStep([stream.place for stream in self._streams], packer, self._ledger.bad_rows, notes)

    def _move_to(self, step: int, places: list[StreamPlace], packer: Any) -> None:
        if self._packer:
            self._packer.load_state_dict(packer or {})
        for stream, place in zip(self._streams, places, strict=True):
            stream.move_to(place)
        self._step = step
        self._failure = None
        self.after = {step: self._after_step()}

    def step(self, number: int) -> D:
        """Counted from 1. Any but the next is reached by walking there, which the workers cannot do backwards."""
        with self._drawing:
            if number <= self._step:
                self._move_to(0, self._beginning.places, self._beginning.packer)
            while self._step < number - 1:
                self._next_step()
            return self._next_step()

    def _next_step(self) -> D:
        if self._failure is not None:
            raise self._failure
        try:
            drawn = self._draw()
        except Exception as error:
            self._failure = error  # half a step is drawn, so no later one would be right
            raise
        self._step += 1
        self.after[self._step] = self._after_step()
        self.after.pop(self._step - STEPS_KEPT, None)
        return drawn

    def state(self, step: int) -> dict[str, Any]:
        """JSON values, with the readers of all ranks."""
        after = self.after[step]
        streams = [
            place._asdict() | {"cursors": [cursor._asdict() for cursor in place.cursors]} for place in after.places
        ]
        return {"stream_format": STREAM_FORMAT, "streams": streams, "packer": after.packer}

    def resume(self, step: int, state: dict[str, Any]) -> None:
        version = state.get("stream_format")
        if isinstance(version, int) and version > STREAM_FORMAT:
            raise CheckpointError(f"The stream of step {step} has format {version}, which needs a newer Bridge.")
        try:
            places = _PLACES.validate_python(state.get("streams"))
        except ValidationError:
            places = []
        if version != STREAM_FORMAT or len(places) != len(self._streams) or not all(map(_fits, places, self._streams)):
            raise CheckpointError(f"The stream's state at step {step} is damaged. Move that checkpoint away.")
        self._move_to(step, places, state.get("packer"))

    @contextmanager
    def in_workers(self, group: "dist.ProcessGroup", count: int, on_start: Callable[[], None]) -> Iterator[None]:
        """Every rank of `group` has `count` workers for each stream, and must ask for the same steps."""
        from bridge.data.stream.peers import Peers, StreamClosedError

        peers = Peers(group)
        patience = _PATIENCE_AFTER_ERROR_SECONDS
        try:
            for stream in self._streams:
                stream.start(peers, count, on_start)
            yield
            patience = _PATIENCE_SECONDS
        finally:
            self._failure = StreamClosedError()  # for the steps that the loader has asked for in advance
            peers.close(patience)
            if self._drawing.acquire(timeout=patience):
                self._drawing.release()
            for stream in self._streams:
                stream.stop()
