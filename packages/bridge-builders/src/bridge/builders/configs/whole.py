"""`TrainingConfig`: all sections, read from YAML with dotted overrides."""

import copy
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, Self, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from bridge.builders.configs.base import Params
from bridge.builders.configs.data import DataParams
from bridge.builders.configs.model import DTYPES, ModelParams, PeftParams
from bridge.builders.configs.sharding import DeepSpeedParams, FSDPParams
from bridge.builders.configs.training import MixedPrecisionDtype, TrainingParams
from bridge.builders.errors import OumiConfigError
from bridge.errors import ConfigError, did_you_mean
from bridge.settings import user_path
from bridge.training.overrides import parse_mapping, parse_overrides, read_mapping
from bridge.yaml_values import to_yaml, without_words


@functools.cache
def _adapter() -> TypeAdapter[Any]:
    return TypeAdapter(TrainingConfig)


@dataclass
class TrainingConfig(Params):
    data: DataParams = field(default_factory=DataParams)
    model: ModelParams = field(default_factory=ModelParams)
    training: TrainingParams = field(default_factory=TrainingParams)
    peft: PeftParams = field(default_factory=PeftParams)
    fsdp: FSDPParams = field(default_factory=FSDPParams)
    deepspeed: DeepSpeedParams = field(default_factory=DeepSpeedParams)

    def _check(self) -> None:
        if self.model.compile:
            raise OumiConfigError("model.compile is not for training. Set training.compile instead.")
        if self.fsdp.enable_fsdp and self.deepspeed.enable_deepspeed:
            raise OumiConfigError("Set fsdp.enable_fsdp or deepspeed.enable_deepspeed, not both.")
        is_mixed = self.training.mixed_precision_dtype != MixedPrecisionDtype.NONE
        if is_mixed and DTYPES[self.model.torch_dtype_str] != "float32":
            raise OumiConfigError("training.mixed_precision_dtype needs model.torch_dtype_str: float32.")

    @classmethod
    def from_yaml(cls, config_path: str | Path) -> Self:
        return cls.from_yaml_and_arg_list(config_path, [])

    @classmethod
    def from_str(cls, config_str: str) -> Self:
        try:
            return cls._from_values(parse_mapping(config_str, "The config"), {}, "")
        except ConfigError as error:
            raise OumiConfigError(str(error)) from None

    @classmethod
    def from_yaml_and_arg_list(
        cls, config_path: str | Path | None, arg_list: Iterable[str] | Mapping[str, Any]
    ) -> Self:
        """`arg_list` holds overrides such as `training.max_steps=5` and `data.train.datasets.0.split=test`."""
        try:
            values = {} if config_path is None else read_mapping(user_path(config_path))
            changes = arg_list if isinstance(arg_list, Mapping) else parse_overrides(arg_list)
            return cls._from_values(values, changes, f"{config_path}: " if config_path else "")
        except ConfigError as error:
            raise OumiConfigError(str(error)) from None

    @classmethod
    def _from_values(cls, values: Any, changes: Mapping[str, Any], place: str) -> Self:
        if not isinstance(values, dict | None):
            raise OumiConfigError(f"{place}Expected sections such as model, data and training.")
        values = {name: section for name, section in (values or {}).items() if section is not None}
        for key, value in without_words(dict(changes)).items():
            path = _steps(key)
            values = _replaced(values, path, _free_form(key, value) if _kind_at(path) is Any else value, key)
        try:
            return _adapter().validate_python(values)
        except ValidationError as error:
            raise OumiConfigError(place + _explain(error)) from None

    def to_yaml(self, config_path: str | Path) -> None:
        values = _adapter().dump_python(self, mode="json")
        user_path(config_path).write_text(to_yaml(values), "utf-8")


def _steps(key: str) -> list[str]:
    return re.sub(r"\[(\d+)\]", r".\1", key.removeprefix("--")).split(".")


def _kind_at(path: Sequence[object]) -> Any:
    """The type of a field: `Any` inside a free-form mapping, and None where there is no such field."""
    kind: Any = TrainingConfig
    for step in path:
        options = [kind] if get_origin(kind) in (list, dict) else get_args(kind) or [kind]
        if is_dataclass(kind):
            kind = next((field.type for field in fields(kind) if field.name == step), None)
        elif get_origin(options[0]) is list and str(step).isdecimal():
            kind = get_args(options[0])[0]
        elif get_origin(options[0]) is dict or kind in (Any, DeepSpeedParams):
            kind = Any
        else:
            return None
    return kind


def is_oumi_key(key: str) -> bool:
    return _kind_at(_steps(key)) is not None


def keys_beside(key: str) -> list[str]:
    """The dotted keys of the deepest section that `key` reaches."""
    path = _steps(key)[:-1]
    while not is_dataclass(_kind_at(path)):
        path.pop()
    return [".".join([*path, field.name]) for field in fields(_kind_at(path))]


def _free_form(key: str, value: Any) -> Any:
    """No field's type reads this text, so YAML does."""
    is_word = isinstance(value, str) and re.fullmatch(r"[\w.+-]+", value)
    return parse_mapping(value, key) if is_word else value


def _replaced(held: Any, path: list[str], value: Any, key: str) -> Any:
    """A copy, since YAML's anchors let two places hold one object. A mapping is merged, as in Oumi."""
    if not path:
        if not (isinstance(held, dict) and isinstance(value, dict) and value):
            return value
        return held | {name: _replaced(held.get(name), [], member, key) for name, member in value.items()}
    step, *rest = path
    if not isinstance(held, list | dict):
        held = [] if step.isdecimal() else {}
    held = copy.copy(held)
    if isinstance(held, dict):
        return held | {step: _replaced(held.get(step), rest, value, key)}
    if not step.isdecimal() or int(step) > len(held):
        raise OumiConfigError(f"{key}: that list has {len(held)} entries, numbered from 0, and no {step}.")
    place = int(step)
    held[place : place + 1] = [_replaced(held[place] if place < len(held) else None, rest, value, key)]
    return held


def _explain(error: ValidationError) -> str:
    first = error.errors()[0]
    path = list(map(str, first["loc"]))
    if first["type"] == "unexpected_keyword_argument":
        key = ".".join(path)
        return f"Unknown key {key}. {did_you_mean(key, keys_beside(key))}"
    while _kind_at(path) is None:  # the members of a union add their names
        path.pop()
    if first["type"] == "value_error":
        message = first["msg"].removeprefix("Value error, ")
        return f"{'.'.join(path)}: {message}" if path else message
    reason = "should be a mapping" if first["type"] == "dataclass_type" else first["msg"].removeprefix("Input ")
    given = first["input"]
    shown = type(given).__name__ if isinstance(given, list | dict) else repr(given)[:80]
    return f"{'.'.join(path)}: {reason} (got {shown})."
