"""From a step's rows to this rank's packs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from bridge.data.dataset import Rows
from bridge.data.index import IndexFindings, Sample
from bridge.data.packing import plan_packs
from bridge.data.sequence import Sequence, shared_prompt_length
from bridge.training.batch import Batch
from bridge.training.runtime import hardware

if TYPE_CHECKING:
    from bridge.models.language.task import LanguageTask
    from bridge.training.runtime.distributed import Runtime


@dataclass(frozen=True)
class _ListedSequences:
    """Sequences in memory, as a `RowIndex`."""

    sequences: list[Sequence]

    @property
    def findings(self) -> IndexFindings:
        return IndexFindings(rows=len(self))

    def column(self, name: str) -> NDArray[Any]:
        def size(sequence: Sequence) -> int:
            if name in ("length", "first"):
                return len(sequence)
            if name == "labels":
                return int(sequence.trained.sum())
            return sum(span.stop - span.start for span in sequence.media if span.media.kind == name)

        return np.array([size(sequence) for sequence in self.sequences], np.int64)

    def __len__(self) -> int:
        return len(self.sequences)

    def __getitem__(self, row: int) -> Sample:
        return Sample([self.sequences[row]], "")

    def as_rows(self) -> Rows[Sample]:
        return Rows([self], np.zeros(len(self), np.int64), np.arange(len(self)))


def _own_packs(
    task: LanguageTask, lengths: list[int], read: Callable[[int], Sample], values: list[Any] | None, runtime: Runtime
) -> tuple[list[Any], list[list[str]]]:
    """The packs, and the origins of each one's rows."""
    replicas = runtime.groups.dp
    capacity = hardware.micro_batch_tokens(task.config) if task.config.data.pack else 0
    packs = []
    origins = []
    for places in plan_packs(lengths, capacity, replicas.size())[replicas.rank()]:
        samples = [read(place) for place in places]
        pack = task.micro_batch(samples, runtime)
        if values is not None:
            pack.sample_values = [values[place] for place in places]
        packs.append(pack)
        origins.append([sample.origin for sample in samples])
    return packs, origins


def batch_of_rows(task: LanguageTask, rows: Rows[Sample], runtime: Runtime) -> Batch:
    """Reads only this rank's rows."""
    lengths = rows.column("length")
    packs, origins = _own_packs(task, lengths.tolist(), rows.__getitem__, None, runtime)
    return Batch(packs, int(lengths.sum()), int(rows.column("labels").sum()), task.flops(rows), origins)


def batch_of_samples(
    task: LanguageTask, samples: list[Sample], runtime: Runtime, values: list[Any] | None = None
) -> Batch:
    """`values` has an entry for each sample, which its pack keeps in `sample_values`."""
    lengths = []
    spared: list[Sequence] = []
    for sample in samples:
        shared = shared_prompt_length(sample.sequences) if task.shares_prompts else 0
        repeats = [sequence.window(0, shared) for sequence in sample.sequences[1:] if shared]
        lengths.append(sum(map(len, sample.sequences)) - sum(map(len, repeats)))
        spared += repeats
    packs, origins = _own_packs(task, lengths, samples.__getitem__, values, runtime)

    rows = _ListedSequences([sequence for sample in samples for sequence in sample.sequences]).as_rows()
    flops = task.flops(rows) - (task.flops(_ListedSequences(spared).as_rows()) if spared else 0.0)
    return Batch(packs, int(rows.column("length").sum()), int(rows.column("labels").sum()), flops, origins)
