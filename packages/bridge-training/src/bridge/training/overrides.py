"""Reads configs from YAML and applies `key=value` overrides, with errors that name the key."""

from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from bridge.errors import ConfigError, did_you_mean
from bridge.training.config import ConfigContainer
from bridge.training.plugins import PACKAGES, how_to_install
from bridge.training.spelling import is_section, kinds_in, nested, read_as
from bridge.yaml_values import NULL_WORDS, YamlError, parse_words, without_words

GROUP = "bridge.configs"
MAX_CONFIG_BYTES = 1 << 20
_ALTERNATIVES = {"train.steps": "train.epochs", "train.epochs": "train.steps"}
_FREE_FORM = "data.template_options"


def config_keys(section: type[BaseModel] = ConfigContainer, prefix: str = "") -> Iterator[str]:
    """Every dotted key, those of sections included."""
    for name, field in section.model_fields.items():
        yield prefix + name
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from config_keys(field.annotation, f"{prefix}{name}.")


def config_class(task: object) -> type[ConfigContainer]:
    installed = entry_points(group=GROUP)
    if isinstance(task, str) and task in installed.names:
        kind: type[ConfigContainer] = installed[task].load()
        return kind
    if isinstance(task, str) and task in PACKAGES and task not in entry_points(group="bridge.tasks").names:
        raise ConfigError(f"task={task} {how_to_install(PACKAGES[task])}")
    return ConfigContainer


def _unknown(key: str, known: list[str]) -> str:
    section, _, name = key.rpartition(".")
    if same_name := [other for other in known if other.rpartition(".")[2] == name]:
        return f"Unknown key {key}. Did you mean {' or '.join(same_name)}?"
    # Under a misspelt section, any key may be meant.
    siblings = [other for other in known if other.rpartition(".")[0] == section]
    return f"Unknown key {key}. {did_you_mean(key, siblings or known)}"


def _entry_keys(annotation: Any) -> list[str]:
    """Those of the sections that a list or a union can hold."""
    return [name for kind in filter(is_section, kinds_in(annotation)) for name in kind.model_fields]


def _explain(errors: list[ErrorDetails], kind: type[BaseModel]) -> str:
    known = list(config_keys(kind))

    def key_of(error: ErrorDetails) -> str:
        prefixes = (".".join(map(str, error["loc"][:n])) for n in range(len(error["loc"]), 0, -1))
        return next((prefix for prefix in prefixes if prefix in known), "")

    for error in errors:
        if error["type"] == "extra_forbidden":
            key = ".".join(map(str, error["loc"]))
            if key.rpartition(".")[0] in [*known, ""]:
                return _unknown(key, known)
            annotation: Any = kind
            for name in key_of(error).split("."):
                annotation = annotation.model_fields[name].annotation
            return f"{key_of(error)}: an entry takes {', '.join(_entry_keys(annotation))}, not {error['loc'][-1]}."
    # A value that fits no member of a union fails once for each; the deepest failures say the most.
    key = key_of(errors[0])
    failures = [error for error in errors if key_of(error) == key]
    depth = max(len(error["loc"]) for error in failures)
    failures = [error for error in failures if len(error["loc"]) == depth]
    reasons = dict.fromkeys(e["msg"].removeprefix("Value error, ").removeprefix("Input ") for e in failures)
    given = "" if isinstance(failures[0]["input"], dict) else f" (got {str(failures[0]['input'])[:80]!r})"
    return f"{key}{': ' * bool(key)}{', or '.join(reasons)}{given}."


def validated[S: BaseModel](kind: type[S], values: Any, place: str = "") -> S:
    try:
        return kind.model_validate(read_as(kind, values))
    except ValidationError as error:
        raise ConfigError(place + _explain(error.errors(), kind)) from None


def _parse_value(key: str, text: str) -> Any:
    """Scalars stay text for the key's own type to read, so `output=007` is not the number 7."""
    if text in NULL_WORDS:
        return None
    if not (text.startswith(("[", "{")) or key.startswith(_FREE_FORM)):
        return text
    try:
        return parse_words(text)
    except YamlError as error:
        problem = f"{text[:80]} is not a YAML list or mapping ({error})"
        raise ConfigError(f"{key}: {problem}. Quote it for your shell.") from None


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    values = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals:
            raise ConfigError(f"Expected key=value, such as train.steps=100, but got {argument!r}.")
        values[key] = _parse_value(key, text)
    return values


def _assign(values: dict[str, Any], key: str, value: Any, known: list[str]) -> None:
    if key not in known and key.rpartition(".")[0] != _FREE_FORM:
        raise ConfigError(_unknown(key, known))
    if members := sorted(other for other in known if other.startswith(f"{key}.")):
        if not isinstance(value, Mapping | None):
            raise ConfigError(f"{key} is a section. Set one of its keys, as in {members[0]}=VALUE.")
        for name, member in (value or {}).items():
            _assign(values, f"{key}.{name}", member, known)
        return
    *sections, name = key.split(".")
    for section in sections:
        values = values[section]
    values[name] = value


def override[C: ConfigContainer](config: C, changes: Mapping[str, Any]) -> C:
    """A copy of `config` with dotted keys replaced. Setting steps unsets epochs, and the reverse."""
    values, known = config.model_dump(), list(config_keys(type(config)))
    if "recompute" not in config.model.model_fields_set:  # it stays unset, which leaves it to the GPU
        del values["model"]["recompute"]
    for key, other in _ALTERNATIVES.items():
        if changes.get(key) is not None:
            _assign(values, other, None, known)
    for key, value in changes.items():
        _assign(values, key, value, known)
    return validated(type(config), values)


def _parse(text: str | bytes, name: object) -> Any:
    if len(text) > MAX_CONFIG_BYTES:
        raise ConfigError(f"{name} is larger than the limit of 1 MiB for a config. Is it a data file?")
    try:
        return parse_words(text)
    except YamlError as error:
        raise ConfigError(f"{name}{error.place}: {error}.") from None


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_CONFIG_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path} cannot be read: {error}.") from None
    return _parse(text, path)


def parse_mapping(text: str | bytes, name: object) -> Any:
    """The plain values of some YAML, which messages call `name`."""
    return without_words(_parse(text, name))


def read_mapping(path: Path) -> Any:
    return without_words(_read(path))


def read_yaml(path: Path) -> ConfigContainer:
    values = _read(path)
    if not isinstance(values, dict):
        raise ConfigError(f"{path} should hold sections such as model and data. `bridge recipes sft` prints a start.")
    kind = config_class(values.get("task"))
    try:
        sections = nested(kind, values)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    return validated(kind, sections, f"{path}: ")


def media_from_here(config: ConfigContainer) -> dict[str, Any]:
    """The change by which paths in a program's own rows start at the working directory, where a recipe takes media."""
    takes_media = getattr(config.data, "reads_caption_files", False)
    return {"data.media_root": Path.cwd()} if takes_media and config.data.media_root is None else {}
