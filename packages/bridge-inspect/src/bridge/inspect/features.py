"""Which statistics of which layers on which steps: nvdlfw-inspect's config, checked before anything runs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from nvdlfw_inspect.logging import enable_logging_at_current_step
from pydantic import BeforeValidator, Field, PositiveInt, ValidationError, field_validator, model_validator

from bridge.errors import ConfigError, did_you_mean
from bridge.inspect.moments import STATISTICS
from bridge.settings import Section, user_path
from bridge.training.overrides import read_mapping

type Role = Literal["activation", "weight", "output", "gradient", "dgrad", "wgrad"]

LOG_STATS = "LogTensorStats"
UPDATE_RATIO = "update_ratio"
EXPERT_LOAD = "expert_load"
_ONLY_FOR = {UPDATE_RATIO: "weight", EXPERT_LOAD: "output"}
_LAYER_NUMBER = re.compile(r"\.(\d+)(?:\.|$)")

DEFAULT_EVERY = 25
_DEFAULT_STATS = {
    "output": ["std", "cur_amax", "zeros%", "non_finite%", EXPERT_LOAD],
    "gradient": ["std"],
    "weight": ["l2_norm", UPDATE_RATIO],
    "wgrad": ["l2_norm", "zeros%"],
}
DEFAULT_FEATURES = {
    "default": {
        "enabled": True,
        "layers": {"layer_types": ["all"]},
        LOG_STATS: {
            "enabled": True,
            "freq": DEFAULT_EVERY,
            "first_step": True,
            "tensors_struct": [{"tensor": role, "stats": stats} for role, stats in _DEFAULT_STATS.items()],
        },
    }
}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


type _Several[T] = Annotated[list[T], BeforeValidator(_listed)]


class StatisticsRequest(Section):
    """Which statistics to log for one of a layer's tensors, such as its output, and on which steps."""

    tensor: Role
    stats: list[str] = Field(min_length=1)
    freq: PositiveInt = 1
    start_step: int | None = 0
    end_step: int | None = -1
    start_end_list: list[tuple[int, int]] | None = None
    first_step: bool = False

    @field_validator("stats", mode="before")
    @classmethod
    def _known(cls, stats: Any) -> list[str]:
        names = [str(name).lower() for name in _listed(stats)]
        known = [*STATISTICS, *_ONLY_FOR]
        unknown = [name for name in names if name not in known]
        if unknown:
            raise ValueError(f"{unknown[0]} is no statistic. {did_you_mean(unknown[0], known)}")
        return names

    @model_validator(mode="after")
    def _fits_the_role(self) -> Self:
        for name in self.stats:
            if _ONLY_FOR.get(name, self.tensor) != self.tensor:
                raise ValueError(f"{name} is a statistic of {_ONLY_FOR[name]}, not of {self.tensor}")
        return self

    def is_due(self, step: int) -> bool:
        if self.first_step and step == 1:
            return True
        start = self.start_step or 0
        end = -1 if self.end_step is None else self.end_step
        return bool(enable_logging_at_current_step(step, self.freq, start, end, self.start_end_list))


class Selector(Section):
    """Chooses layers: by exact names if given, else by a pattern if given, else by both number and type."""

    exact_layer_names: _Several[str] | None = None
    layer_name_regex_pattern: re.Pattern[str] | None = None
    layer_numbers: _Several[int | Annotated[str, Field(pattern=r"^(all|\d+-\d+)$")]] | None = None
    layer_types: _Several[str] | None = None

    @model_validator(mode="after")
    def _selects_something(self) -> Self:
        if not self.model_dump(exclude_none=True):
            raise ValueError(f"give one of {', '.join(type(self).model_fields)}")
        return self

    def matches(self, name: str) -> bool:
        if self.exact_layer_names is not None:
            return name in self.exact_layer_names
        if self.layer_name_regex_pattern is not None:
            return self.layer_name_regex_pattern.search(name) is not None
        has_type = self.layer_types is None or any(kind == "all" or kind in name for kind in self.layer_types)
        return has_type and self._has_number(name)

    def _has_number(self, name: str) -> bool:
        if self.layer_numbers is None or "all" in self.layer_numbers:
            return True
        number = _LAYER_NUMBER.search(name)
        spans = (str(entry).split("-") for entry in self.layer_numbers)
        return number is not None and any(int(span[0]) <= int(number[1]) <= int(span[-1]) for span in spans)


@dataclass
class FeatureSection:
    """One named section of the config: a choice of layers, and what to do with their tensors."""

    name: str
    layers: Selector
    requests: list[StatisticsRequest]
    others: dict[tuple[str, str], dict[str, Any]]
    """Features that Bridge does not implement itself, by namespace and name."""
    for_library: dict[str, Any]


def _checked[T: Section](kind: type[T], values: Any, place: str) -> T:
    try:
        return kind.model_validate(values)
    except ValidationError as failure:
        error = next((e for e in failure.errors() if e["type"] == "extra_forbidden"), failure.errors()[0])
        key = str(error["loc"][0]) if error["loc"] else ""
        reason = error["msg"].removeprefix("Value error, ")
        if error["type"] == "extra_forbidden":
            reason = f"unknown key. {did_you_mean(key, kind.model_fields)}"
        raise ConfigError(f"{place}.{key}: {reason}" if key else f"{place}: {reason}") from None


def _is_enabled(values: Any, place: str) -> bool:
    if not isinstance(values, dict) or not isinstance(values.get("enabled"), bool):
        raise ConfigError(f"{place} needs `enabled: true` or `enabled: false`.")
    return bool(values["enabled"])


def _requests(feature: dict[str, Any], place: str) -> Iterator[StatisticsRequest]:
    shared = {key: value for key, value in feature.items() if key not in ("enabled", "tensors", "tensors_struct")}
    if ("tensors" in feature) == ("tensors_struct" in feature):
        raise ConfigError(f"{place} needs either `tensors` or `tensors_struct`.")
    entries = feature.get("tensors") or feature.get("tensors_struct")
    for entry in _listed(entries):
        yield _checked(StatisticsRequest, shared | (entry if isinstance(entry, dict) else {"tensor": entry}), place)


def _section(name: str, values: dict[str, Any], place: str) -> FeatureSection:
    layers = _checked(Selector, values.get("layers", {}), f"{place}.layers")
    for_library = {"enabled": True, "layers": layers.model_dump(mode="json", exclude_none=True)}
    section = FeatureSection(name, layers, requests=[], others={}, for_library=for_library)
    for key, value in values.items():
        if key in ("enabled", "layers"):
            continue
        is_namespace = (
            isinstance(value, dict) and "enabled" not in value and all(isinstance(v, dict) for v in value.values())
        )
        features = value if is_namespace else {key: value}
        for feature, options in features.items():
            if not _is_enabled(options, f"{place}.{feature}"):
                continue
            namespace = key if is_namespace else "base"
            section.for_library.setdefault(namespace, {})[feature] = options
            if feature == LOG_STATS:
                section.requests += _requests(options, f"{place}.{feature}")
            else:
                section.others[namespace, feature] = options
    return section


def read_features(features: dict[str, Any] | str | None) -> list[FeatureSection]:
    """The enabled sections of a mapping, of a YAML file, or of the default."""
    place = f"{features}: " if isinstance(features, str) else "tensor_inspect.features."
    values = read_mapping(user_path(features)) if isinstance(features, str) else features or DEFAULT_FEATURES
    if not isinstance(values, dict):
        raise ConfigError(f"{features} should hold named sections, each with `enabled`, `layers` and features.")
    enabled = {name: section for name, section in values.items() if _is_enabled(section, f"{place}{name}")}
    sections = [_section(name, section, f"{place}{name}") for name, section in enabled.items()]
    if not any(section.requests or section.others for section in sections):
        raise ConfigError(f"{place.rstrip('.: ')} enables no feature. Enable one, or set tensor_inspect.enabled=false.")
    return sections
