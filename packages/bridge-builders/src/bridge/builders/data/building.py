"""The three functions that build data sets."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import datasets
import numpy as np
from torch.utils import data as torch_data

from bridge.builders.collators import marker_collator
from bridge.builders.configs import (
    DataParams,
    DatasetParams,
    DatasetSplit,
    DatasetSplitParams,
    ModelParams,
    TrainingConfig,
)
from bridge.builders.data.encoding import OumiEncoder
from bridge.builders.data.mixing import MixedDataset, draw, find_replies, open_split
from bridge.builders.data.opening import Opened
from bridge.builders.data.settings import data_settings
from bridge.builders.data.streaming import StreamedMixture, is_read_in_order
from bridge.builders.data.tables import plain_table, token_iterable, token_table
from bridge.builders.errors import DatasetError
from bridge.builders.vision import ImageRows, frontend_of, uses_images
from bridge.data.config import DataConfig
from bridge.errors import DataError
from bridge.training.console import say
from bridge.training.overrides import validated


class _Streamed(torch_data.IterableDataset[Any]):
    def __init__(self, rows: Any) -> None:
        self._rows = rows

    def __iter__(self) -> Iterator[Any]:
        worker = torch_data.get_worker_info()
        places = range(worker.id, len(self._rows), worker.num_workers) if worker else range(len(self._rows))
        return (self._rows[place] for place in places)


def _as_given(split: DatasetSplitParams, sources: list[Opened], seed: int) -> Any:
    """Not tokenised: a user's class has done that or not, as it chose, and the other trainers do it themselves."""
    sets = [plain_table(list(s.values())) if s.registered is None else s.registered for s in sources]
    chosen, rows = draw(split, list(map(len, sets)), seed)
    order = (np.cumsum([0, *map(len, sets)])[chosen] + rows).tolist()
    if len(sets) == 1 and order == list(range(len(sets[0]))):
        return sets[0]
    if all(isinstance(part, datasets.Dataset) and part.features == sets[0].features for part in sets):
        return datasets.concatenate_datasets(sets).select(order)
    return torch_data.Subset(torch_data.ConcatDataset(sets), order)


def _is_tokenised_here(source: Opened) -> bool:
    if source.registered is not None or source.kind == "pair":
        return False
    if "return_conversations_format" in source.params.dataset_kwargs:
        return False
    return source.known is not None or source.kind in ("chat", "document")


def _tokenised(
    config: TrainingConfig,
    split: DatasetSplitParams,
    sources: list[Opened],
    tokenizer: Any,
    seed: int,
    settings: DataConfig,
    is_lazy: bool,
) -> Any:
    frontend = frontend_of(config, split, tokenizer) if uses_images(config, split) else None
    encoder = OumiEncoder(tokenizer, settings, vocab_size=np.iinfo(np.int32).max, pairs=False, media=frontend)
    encoder = encoder.changed(collator=marker_collator(config.data.train, tokenizer))
    sources = find_replies(sources, config.data.train, tokenizer)
    is_masked = settings.loss_on != "all"
    pad_token = tokenizer.pad_token_id or 0
    if is_lazy:
        streamed = StreamedMixture(encoder, split, sources, enforce_budget=True, positions=None)
        for notice in (notice for source in sources for notice in source.notices):
            say(f"Note: {notice}")
        table = token_iterable(streamed.windows, pad_token, is_masked)
    else:
        mixed = MixedDataset(encoder)
        stream = mixed.mix(split, sources, seed)
        # A trainer finds that out itself for rows of text, once its collator has masked them.
        for notice in mixed.notices() + (mixed.prompt_notices() if frontend else []):
            say(f"Note: {notice}")
        if frontend:
            return ImageRows(stream, frontend, is_masked)
        table = token_table(stream, pad_token, is_masked)
    wants_tensors = any(params.dataset_kwargs.get("return_tensors") for params in split.datasets)
    return table.with_format("torch") if wants_tensors else table


def build_split(
    config: TrainingConfig, tokenizer: Any, name: DatasetSplit, seed: int | None, settings: DataConfig | None = None
) -> Any:
    """`settings` are those of a run, in place of the lengths and masks that `config` implies."""
    split = config.data.get_split(name)
    split.finalize_and_validate()
    if not split.datasets:
        raise DatasetError(f"data.{name}.datasets is empty, so there is nothing to build.")
    seed = next(value for value in (seed, split.seed, config.training.data_seed) if value is not None)
    settings = settings or validated(DataConfig, data_settings(config))
    try:
        objective = config.training.trainer_type.objective
        is_for_sft = tokenizer is not None and objective in ("sft", "dpo")  # pairs are told by their shape
        is_lazy = is_for_sft and is_read_in_order(split) and not uses_images(config, split)
        open_sources = functools.partial(open_split, split, tokenizer, settings.max_bad_rows, objective == "grpo")
        sources = open_sources(in_place=is_lazy)
        if split.pack and (tokenizer is None or uses_images(config, split) or sources[0].kind == "pair"):
            raise DatasetError(f"data.{name}.pack needs a tokenizer, and rows of chats or documents without images.")
        if is_for_sft and (split.pack or any(map(_is_tokenised_here, sources))):
            rows = _tokenised(config, split, sources, tokenizer, seed, settings, is_lazy)
        else:
            rows = _as_given(split, open_sources() if is_lazy else sources, seed)
    except DataError as error:
        raise DatasetError(str(error)) from None
    if not split.stream or isinstance(rows, datasets.IterableDataset):
        return rows
    return rows.to_iterable_dataset() if isinstance(rows, datasets.Dataset) else _Streamed(rows)


def _mixture_of_data(
    data_params: DataParams,
    tokenizer: Any,
    dataset_split: DatasetSplit,
    seq_length: int | None = None,
    seed: int | None = None,
) -> Any:
    config = TrainingConfig(data=data_params, model=ModelParams(model_max_length=seq_length))
    return build_split(config, tokenizer, dataset_split, seed)


def _with_newer_form[F: Callable[..., Any]](build: F) -> F:
    @functools.wraps(build)
    def either(*args: Any, **kwargs: Any) -> Any:
        is_newer = "data_params" in kwargs or (args and isinstance(args[0], DataParams))
        return (_mixture_of_data if is_newer else build)(*args, **kwargs)

    return cast(F, either)


@_with_newer_form
def build_dataset_mixture(
    config: TrainingConfig, tokenizer: Any, dataset_split: DatasetSplit, seed: int | None = None
) -> Any:
    """One split, sampled, mixed, tokenised and packed as `config` says.

    Oumi's newer form works too: `(data_params, tokenizer, dataset_split, seq_length=None, seed=None)`.
    """
    return build_split(config, tokenizer, dataset_split, seed)


def build_dataset_from_params(
    dataset_params: DatasetParams,
    tokenizer: Any,
    seed: int | None = None,
    stream: bool = False,
    pack: bool = False,
    use_torchdata: bool | None = None,
) -> Any:
    """A training mixture of one data set. `use_torchdata` picks one of Oumi's loaders, and changes nothing."""
    split = DatasetSplitParams([dataset_params], stream=stream, pack=pack, use_torchdata=use_torchdata)
    return build_split(TrainingConfig(data=DataParams(train=split)), tokenizer, DatasetSplit.TRAIN, seed)


def build_dataset(
    dataset_name: str,
    tokenizer: Any,
    seed: int | None = None,
    stream: bool = False,
    pack: bool = False,
    use_torchdata: bool | None = None,
    **kwargs: Any,
) -> Any:
    """As `build_dataset_from_params`, with the fields of `DatasetParams` as `kwargs`."""
    params = DatasetParams(dataset_name=dataset_name, **kwargs)
    return build_dataset_from_params(params, tokenizer, seed, stream, pack, use_torchdata)
