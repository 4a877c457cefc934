"""Chooses the task for a script's own model, data sets and collator."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import peft
from transformers import PreTrainedModel

from bridge.builders.configs import DatasetParams, DatasetSplitParams, TrainingConfig, TrainingParams
from bridge.builders.data.encoding import Collator, Finished, OumiEncoder, collated
from bridge.builders.data.opening import Objects, Opened, View, items_of
from bridge.builders.data.settings import NO_LIMIT, TRL_MAX_LENGTH, TRL_TRAINERS, length_given
from bridge.builders.data.tables import token_table
from bridge.builders.engine.calling import ComputeLoss
from bridge.builders.engine.collated_task import CollatedData, CollatedTask
from bridge.builders.engine.config import OumiConfig
from bridge.builders.engine.held import HeldSource, fingerprint_of, inner_model
from bridge.builders.engine.text_task import OumiTask
from bridge.builders.errors import DatasetError
from bridge.builders.processing import IGNORE_INDEX, LENGTH_WAS_SET
from bridge.builders.text_collators import TextCollatorWithPadding, is_numeric
from bridge.data.rows import BadRowError
from bridge.data.token_rows import TOKEN_COLUMNS, sequences_of
from bridge.models.language.task import LanguageTask

if TYPE_CHECKING:
    from bridge.builders.engine.live_model import LiveWeights
    from bridge.training.checkpoint.reader import Checkpoint

# What a collator may add that says no more than `position_ids` do.
_PACKING_HINTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def as_sequence(dataset: Any, name: str, most: int | None) -> Any:
    """A stream is read here, up to the `most` rows that the run will use."""
    if not (hasattr(dataset, "__iter__") or hasattr(dataset, "__len__")) or isinstance(dataset, str | Mapping):
        raise DatasetError(f"{name} should be a data set of rows, not a {type(dataset).__name__}.")
    try:
        rows = dataset if len(dataset) and hasattr(dataset, "__getitem__") else list(dataset)
    except TypeError:
        rows = list(islice(dataset, most))
    if not len(rows):
        raise DatasetError(f"{name} has no rows.")
    return rows


@dataclass
class Script:
    """What a trainer was given."""

    model: Any
    args: TrainingParams
    train: Any
    validation: Any
    tokenizer: Any
    given_collator: Collator | None
    compute_loss: ComputeLoss | None = None
    compute_metrics: Callable[..., Any] | None = None
    reduce_logits: Callable[..., Any] | None = None
    whole_config: TrainingConfig | None = None
    rewards: Sequence[Callable[..., Any]] = ()
    teacher: Any = None
    """A model in memory."""
    teacher_name: str | None = None
    has_starting_adapter: bool = False
    patience: int | None = None
    is_stream: bool = False
    has_eval_dataset: bool = False
    name_of_rows: str = "train_dataset"
    """What messages call `train`."""

    @property
    def is_collated(self) -> bool:
        """Whether the model is called on padded batches. A loss of the user's needs their logits."""
        return self.compute_loss is not None or not self.predicts_next_tokens

    @property
    def ignore_index(self) -> int:
        own = getattr(self.given_collator, "ignore_index", IGNORE_INDEX)
        return own if self.args.label_ignore_index is None else self.args.label_ignore_index

    @cached_property
    def first_row(self) -> Any:
        return next(iter(items_of(self.train)))

    @cached_property
    def takes_rows_as_they_are(self) -> bool:
        """Whether the collator does. If not, it is one that pads tokens, and gets those alone."""
        try:
            return self.given_collator is not None and bool(self.given_collator([self.first_row]))
        except Exception:  # any real fault shows again when it gets the tokens
            return False

    @property
    def collator(self) -> Collator | None:
        collate = self.given_collator
        if collate is None or self.takes_rows_as_they_are:
            return collate
        return lambda rows: collate([{name: v for name, v in row.items() if is_numeric(v)} for row in rows])

    @cached_property
    def predicts_next_tokens(self) -> bool:
        """Whether token ids and a mask say all there is to say about each row."""
        inner = inner_model(self.model)
        row = self.first_row
        is_prompted = isinstance(self.model, peft.PeftModel) and self.model.active_peft_config.is_prompt_learning
        is_causal = isinstance(inner, PreTrainedModel) and inner.can_generate() and not inner.config.is_encoder_decoder
        if is_prompted or not is_causal or inner.config.get_text_config() is not inner.config:
            return False
        if not (hasattr(self.tokenizer, "backend_tokenizer") and isinstance(row, Mapping)):
            return False
        if self.collator is None or not (self.takes_rows_as_they_are or "input_ids" in row):
            return True
        try:
            sequences_of(collated(row, self.collator), self.ignore_index)
        except (BadRowError, KeyError):
            return False
        return set(self.collator([row])) <= {*TOKEN_COLUMNS, *_PACKING_HINTS}

    @property
    def max_length(self) -> int:
        """Where TRL would tokenise or pack the rows, its default beats a tokenizer's own limit, often a huge one."""
        own = min(getattr(self.tokenizer, "model_max_length", None) or NO_LIMIT, NO_LIMIT)
        tokenises = self.args.trainer_type in TRL_TRAINERS and "input_ids" not in self.first_row
        length_was_set = getattr(self.tokenizer, LENGTH_WAS_SET, False)
        if (tokenises or self.args.trainer_kwargs.get("packing")) and not length_was_set:
            own = min(own, TRL_MAX_LENGTH)
        return length_given(self.args) or own


class ScriptedTask(OumiTask):
    def __init__(self, config: OumiConfig, script: Script) -> None:
        super().__init__(config)
        self.script = script
        self.given_rewards = [*script.rewards, *config.grpo.rewards] if script.rewards else ()

    @cached_property
    def source(self) -> HeldSource:
        is_own_reference = self.objective_name in ("dpo", "kto", "grpo")
        return HeldSource(self.config.model, self.script.model, self.script.tokenizer, is_own_reference)

    @property
    def has_starting_adapter(self) -> bool:
        return self.script.has_starting_adapter

    def identity(self) -> dict[str, Any]:
        """A checkpoint replaces the adapter, but not the reference that was made of it."""
        is_referred_to = self.objective_name in ("kto", "grpo") or self.config.dpo.reference == "adapter"
        adapter = fingerprint_of(self.script.model, ()) if is_referred_to and self.has_starting_adapter else None
        return super().identity() | {"oumi.starting_adapter": adapter}

    def frozen_twin(self, source: str, revision: str | None) -> LanguageTask:
        if self.script.teacher is None:
            return super().frozen_twin(source, revision)
        return ScriptedTask(self.teacher_config(source, revision), replace(self.script, model=self.script.teacher))

    def collator(self) -> Collator | None:
        return self.script.collator if self.objective_name == "sft" else None

    def _new_encoder(self) -> OumiEncoder:
        return super()._new_encoder().changed(ignore_index=self.script.ignore_index)

    def opened(self, name: str) -> tuple[DatasetSplitParams, list[Opened]] | None:
        script = self.script
        arguments = script.args.trainer_kwargs
        rows = getattr(script, name)
        if rows is None:
            return None
        params = DatasetParams(script.name_of_rows if name == "train" else "eval_dataset")
        options = {key: value for key, value in arguments.items() if key == "dataset_text_field"}
        is_text = "input_ids" not in script.first_row and not script.takes_rows_as_they_are
        part = View(Objects(params.dataset_name, rows), None, options if is_text else {}, None)
        collator = self.collator()
        finished = Finished(part, collator, bool(collator) and script.takes_rows_as_they_are, script.ignore_index)
        source = Opened(params, [part], is_passing=True)
        with_kind = replace(source, parts=[finished])
        with_kind.kind = source.kind if is_text else "tokens"
        return DatasetSplitParams([params], pack=bool(arguments.get("packing"))), [with_kind]


class ScriptedCollatedTask(CollatedTask):
    """Calls a script's model on padded batches. Rows of text are first tokenised and masked as `ScriptedTask` does."""

    def __init__(self, config: OumiConfig, script: Script) -> None:
        super().__init__(config)
        self.model = script.model
        self.script = script
        self._text_task = None
        if script.predicts_next_tokens:
            in_order = config.model_copy(update={"data": config.data.model_copy(update={"shuffle": False})})
            self._text_task = ScriptedTask(in_order, script)

    @cached_property
    def parts(self) -> CollatedData:
        script = self.script
        given = CollatedData(
            train=script.train,
            validation=script.validation,
            collator=script.collator,
            tokenizer=script.tokenizer,
            rows_per_pass=self.config.oumi.rows_per_pass,
            ignore_index=script.ignore_index,
            compute_loss=script.compute_loss,
        )
        if self._text_task is None:
            return given
        padding = SimpleNamespace(pad_token_id=script.tokenizer.pad_token_id or 0, padding_side="right")

        def table(stream: Any) -> Any:
            return token_table(stream, padding.pad_token_id, is_masked=True) if stream else None

        dataset = self._text_task.dataset
        return replace(
            given,
            train=table(dataset.train),
            validation=table(dataset.validation),
            collator=TextCollatorWithPadding(padding),
            ignore_index=IGNORE_INDEX,
        )

    def data_notices(self) -> list[str]:
        return self._text_task.dataset.notices() if self._text_task else []

    def prepare(self) -> list[str]:
        return [*super().prepare(), *self.data_notices()]

    def take(self, checkpoint: "Checkpoint | LiveWeights") -> None:
        super().take(checkpoint)
        if self._text_task:
            self._text_task.add_stop_tokens()


def task_for(config: OumiConfig, script: Script) -> ScriptedTask | ScriptedCollatedTask:
    return ScriptedCollatedTask(config, script) if script.is_collated else ScriptedTask(config, script)
