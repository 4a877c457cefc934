"""One rank's workers, which are those of Energon's loader.

Each share comes with the cursors after it. So the stream's state is known for every step, however far the workers have
run ahead, and it is not tied to their number as Energon's own saved state is.
"""

import multiprocessing
import os
import pickle
import signal
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from megatron.energon import MapDataset, SavableDataset, TaskEncoder, WorkerConfig, get_savable_loader, stateless

from bridge.data.stream.encoding import StreamEncoder
from bridge.data.stream.schedule import Share
from bridge.errors import DataError, UserError

ROUNDS_AHEAD = 4

type ShareMaker[C] = Callable[[int], Iterator[Share[C]]]
"""From a worker's number over all ranks to its shares."""


def _failed(error: Exception) -> Share[Any]:
    """Every rank raises it, at the step that needs the round."""
    if isinstance(error, UserError):
        return Share(failure=error)
    return Share(failure=RuntimeError(f"A worker of the stream failed:\n{traceback.format_exc()}"))


class _Shares[C](SavableDataset):
    def __init__(self, make: ShareMaker[C], on_start: Callable[[], None], worker_config: WorkerConfig) -> None:
        super().__init__(worker_config=worker_config)
        self._make = make
        self._on_start = on_start

    def __iter__(self) -> Iterator[Share[C]]:
        self._on_start()
        try:
            yield from self._make(self.worker_config.global_worker_id())
        except Exception as error:
            failed = _failed(error)
            while True:
                yield failed

    def len_worker(self, worker_idx: int | None = None) -> int:
        raise TypeError("a stream has no length")

    def reset_state_own(self) -> None:
        """It starts from the cursors that `make` holds."""

    def worker_has_samples(self) -> bool:
        return True

    def config(self) -> dict[str, Any]:
        return {"type": type(self).__qualname__}


class _ShareEncoder[C](TaskEncoder):
    decoder = None  # Energon's own would unpickle members

    def __init__(self, encoder: StreamEncoder[C]) -> None:
        super().__init__()
        self._encoder = encoder

    @stateless  # type: ignore[untyped-decorator]
    def encode_sample(self, sample: Share[C]) -> bytes:
        """Energon would drop a share that raises an error, and torch one that cannot be pickled. So neither can."""
        try:
            sample.encode(self._encoder)
            return pickle.dumps(sample)
        except Exception as error:
            return pickle.dumps(_failed(error))


class EnergonWorkers[C]:
    """Forks them at once, and waits for the first round. `on_start` runs in each."""

    def __init__(
        self,
        make: ShareMaker[C],
        encoder: StreamEncoder[C],
        on_start: Callable[[], None],
        *,
        rank: int,
        ranks: int,
        count: int,
    ) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the workers are the parallelism
        self._count = count
        config = WorkerConfig(rank=rank, world_size=ranks, num_workers=count)
        encoded = MapDataset(
            _Shares(make, on_start, config),
            _ShareEncoder(encoder).encode_sample,
            stateless_map_fn=True,
            worker_config=config,
        )
        others = set(multiprocessing.active_children())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "'pin_memory'|This DataLoader will create|.*use of fork")
            self._loader = get_savable_loader(
                encoded, prefetch_factor=ROUNDS_AHEAD, gc_collect_every_n_steps=0, watchdog_timeout_seconds=None
            )
            self._shares = iter(self._loader)
            self._first: list[Share[C]] | None = self._read_round()
        self._processes = set(multiprocessing.active_children()) - others

    def _read_round(self) -> list[Share[C]]:
        try:
            return [pickle.loads(next(self._shares)) for _ in range(self._count)]
        except (RuntimeError, StopIteration) as error:
            cause = str(error).partition("\n")[0]
            remedy = "If memory ran out, lower data.shuffle_buffer or data.workers"
            return [Share(failure=DataError(f"A worker of the stream has died ({cause}). {remedy}."))]

    def next_round(self) -> list[Share[C]]:
        shares = self._first or self._read_round()
        self._first = None
        return shares

    def close(self) -> None:
        """A worker holds nothing worth waiting for, and torch would wait 5 s for each that is busy."""
        import torch

        iterator = self._loader._iterator
        if iterator is not None and iterator._worker_pids_set:
            torch._C._remove_worker_pids(id(iterator))  # or torch takes their end for a crash
            iterator._worker_pids_set = False
        for process in self._processes:
            if process.pid is not None and process.is_alive():
                os.kill(process.pid, signal.SIGKILL)
        if iterator is not None:
            iterator._shutdown_workers()
