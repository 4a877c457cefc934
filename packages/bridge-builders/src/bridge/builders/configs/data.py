"""The `data` section."""

import math
import os
from dataclasses import dataclass, field, fields
from enum import auto
from pathlib import Path
from typing import Any

from bridge.builders.configs.base import Choice, Params, check_workers
from bridge.builders.errors import OumiConfigError
from bridge.settings import user_path

COMPLETIONS_COLLATOR = "text_completions_only_with_padding"
COLLATORS = ("text_with_padding", COMPLETIONS_COLLATOR, "vision_language_with_padding", "vision_language_sft")


class DatasetSplit(Choice):
    TRAIN = auto()
    VALIDATION = auto()
    TEST = auto()


class MixtureStrategy(Choice):
    FIRST_EXHAUSTED = auto()
    ALL_EXHAUSTED = auto()


class TrainTarget(Choice):
    ALL_ASSISTANT_TURNS = auto()
    FINAL_ASSISTANT_TURN = auto()


@dataclass
class DatasetParams(Params):
    dataset_name: str = ""
    dataset_path: str | None = None
    subset: str | None = None
    split: str = "train"
    dataset_kwargs: dict[str, Any] = field(default_factory=dict)
    sample_count: int | None = None
    mixture_proportion: float | None = None
    shuffle: bool = False
    seed: int | None = None
    shuffle_buffer_size: int = 1000
    trust_remote_code: bool = False
    transform_num_workers: int | str | None = None

    def _check(self) -> None:
        self._within(0, names="sample_count")
        self._within(1, names="shuffle_buffer_size")
        self._within(0, 1, names="mixture_proportion")
        self.dataset_path = self.dataset_path and os.fspath(self.dataset_path)
        self.transform_num_workers = check_workers("transform_num_workers", self.transform_num_workers)
        repeated = sorted(self.dataset_kwargs.keys() & {field.name for field in fields(self)})
        if repeated:
            raise OumiConfigError(f"dataset_kwargs holds {repeated[0]}. Set it beside dataset_name instead.")

    def _check_late(self) -> None:
        if not self.dataset_name:
            raise OumiConfigError("A data set has no dataset_name. For a file of chats, use text_sft.")
        if self.dataset_path and not user_path(self.dataset_path).exists():
            raise OumiConfigError(f"dataset_path: {self.dataset_path} does not exist (looking from {Path.cwd()}).")


@dataclass
class DatasetSplitParams(Params):
    datasets: list[DatasetParams] = field(default_factory=list)
    collator_name: str | None = None
    collator_kwargs: dict[str, Any] = field(default_factory=dict)
    pack: bool = False
    stream: bool = False
    train_target: TrainTarget | None = None
    target_col: str | None = None
    mixture_strategy: MixtureStrategy = MixtureStrategy.FIRST_EXHAUSTED
    seed: int | None = None
    use_torchdata: bool | None = None

    def _check(self) -> None:
        shares = [dataset.mixture_proportion for dataset in self.datasets if dataset.mixture_proportion is not None]
        if shares and len(shares) < len(self.datasets):
            raise OumiConfigError("Give every data set of a split a mixture_proportion, or none.")
        if shares and not math.isclose(sum(shares), 1, abs_tol=1e-6):
            raise OumiConfigError(f"The values of mixture_proportion add up to {sum(shares):g}, not 1.")


@dataclass
class DataParams(Params):
    train: DatasetSplitParams = field(default_factory=DatasetSplitParams)
    test: DatasetSplitParams = field(default_factory=DatasetSplitParams)
    validation: DatasetSplitParams = field(default_factory=DatasetSplitParams)

    def get_split(self, split: DatasetSplit) -> DatasetSplitParams:
        return getattr(self, DatasetSplit(split).value)

    def _check_late(self) -> None:
        if not self.train.datasets:
            raise OumiConfigError("data.train.datasets is empty. Name at least one data set.")
        for name in DatasetSplit:
            split = self.get_split(name)
            collator = self.train.collator_name
            if split.collator_name not in (None, collator):
                raise OumiConfigError(
                    f"data.{name}.collator_name is {split.collator_name}, but data.train has {collator or 'none'}. "
                    "All splits use the collator of data.train."
                )
            if split.train_target and collator != COMPLETIONS_COLLATOR:
                raise OumiConfigError(f"data.{name}.train_target needs collator_name: {COMPLETIONS_COLLATOR}.")
