"""Reads configs from YAML and applies `key=value` overrides, with errors that name the key."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from bridge.errors import ConfigError, did_you_mean
from bridge.settings import accepted_fields, left_out_keys
from bridge.training import plugins
from bridge.training.config import ConfigContainer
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
        if is_section(field.annotation):
            yield from config_keys(field.annotation, f"{prefix}{name}.")


def accepted_keys(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Like `config_keys`, with the keys that a task has left out. Those may be given their default."""
    for name, field in accepted_fields(section).items():
        yield prefix + name
        if is_section(field.annotation):
            yield from accepted_keys(field.annotation, f"{prefix}{name}.")


def config_class(task: object) -> type[ConfigContainer]:
    """The config class of a task. `task` is whatever a file holds under that key, which may be no name at all."""
    if not isinstance(task, str):
        return ConfigContainer
    installed = plugins.installed(GROUP)
    if task in installed.names:
        kind: type[ConfigContainer] = installed[task].load()
        return kind
    plugins.refuse_if_not_installed("bridge.tasks", task, subject=f"task={task}")
    return ConfigContainer


def _unknown(key: str, kind: type[BaseModel]) -> str:
    known = list(config_keys(kind))
    section, _, name = key.rpartition(".")
    same_name = [other for other in known if other.rpartition(".")[2] == name]
    if same_name:
        return f"Unknown key {key}. Did you mean {' or '.join(same_name)}?"
    # Under a misspelt section, any key may be meant.
    siblings = [other for other in known if other.rpartition(".")[0] == section]
    return f"Unknown key {key}. {did_you_mean(key, siblings or known)}"


def _annotation_at(key: str, kind: type[BaseModel]) -> Any:
    """The type of a dotted key. The empty key is the whole config."""
    annotation: Any = kind
    for name in filter(None, key.split(".")):
        annotation = annotation.model_fields[name].annotation
    return annotation


def _key_of(error: ErrorDetails, known: Collection[str]) -> str:
    """The config key that an error is about. Its location may go on into a list or a member of a union."""
    parts = [str(part) for part in error["loc"]]
    prefixes = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
    return next((prefix for prefix in prefixes if prefix in known), "")


def _explain_extra_key(error: ErrorDetails, kind: type[BaseModel], known: Collection[str]) -> str:
    key = ".".join(map(str, error["loc"]))
    name = str(error["loc"][-1])
    holder = _key_of(error, known)
    annotation = _annotation_at(holder, kind)
    if not is_section(annotation):
        entry_kinds = filter(is_section, kinds_in(annotation))
        entry_keys = [entry_key for entry_kind in entry_kinds for entry_key in entry_kind.model_fields]
        return f"{holder}: an entry takes {', '.join(entry_keys)}, not {name}."
    left_out = left_out_keys(annotation).get(name)
    if left_out is None:
        return _unknown(key, kind)
    if is_section(left_out.field.annotation) and isinstance(error["input"], dict):
        changed = (member for member, value in error["input"].items() if not left_out.is_default({member: value}))
        key = f"{key}.{next(changed)}"
    return f"{key} {left_out.reason}; leave {key} unset."


def _explain(errors: list[ErrorDetails], kind: type[BaseModel]) -> str:
    """One sentence about the first key that pydantic refused."""
    known = set(config_keys(kind))
    for error in errors:
        if error["type"] == "extra_forbidden":
            return _explain_extra_key(error, kind, known)
    # A value that fits no member of a union fails once for each; the deepest failures say the most.
    key = _key_of(errors[0], known)
    failures = [error for error in errors if _key_of(error, known) == key]
    depth = max(len(error["loc"]) for error in failures)
    deepest = [error for error in failures if len(error["loc"]) == depth]
    reasons = dict.fromkeys(error["msg"].removeprefix("Value error, ").removeprefix("Input ") for error in deepest)
    value = deepest[0]["input"]
    place = f"{key}: " if key else ""
    given = "" if isinstance(value, dict) else f" (got {str(value)[:80]!r})"
    return f"{place}{', or '.join(reasons)}{given}."


def validated[S: BaseModel](kind: type[S], values: Any, place: str = "") -> S:
    """Makes a section from plain values, or raises a `ConfigError` that starts with `place` and names the key."""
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
    """Turns `key=value` arguments into a mapping from dotted keys to values."""
    values = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals:
            raise ConfigError(f"Expected key=value, such as train.steps=100, but got {argument!r}.")
        values[key] = _parse_value(key, text)
    return values


def _assign(values: dict[str, Any], key: str, value: Any, kind: type[BaseModel]) -> None:
    """Sets a dotted key in nested `values`. A mapping given for a section changes only the keys that it names."""
    accepted = list(accepted_keys(kind))
    if key not in accepted and key.rpartition(".")[0] != _FREE_FORM:
        raise ConfigError(_unknown(key, kind))
    members = sorted(other for other in accepted if other.startswith(f"{key}."))
    if members:
        if not isinstance(value, Mapping | None):
            shown = next((member for member in members if member in config_keys(kind)), members[0])
            raise ConfigError(f"{key} is a section. Set one of its keys, as in {shown}=VALUE.")
        for name, member in (value or {}).items():
            _assign(values, f"{key}.{name}", member, kind)
        return
    *sections, name = key.split(".")
    for section in sections:
        values = values.setdefault(section, {})
    values[name] = value


def override[C: ConfigContainer](config: C, changes: Mapping[str, Any]) -> C:
    """A copy of `config` with dotted keys replaced. Setting steps unsets epochs, and the reverse."""
    kind = type(config)
    values = config.model_dump()
    if "recompute" not in config.model.model_fields_set:  # it stays unset, which leaves it to the GPU
        del values["model"]["recompute"]
    for key, other in _ALTERNATIVES.items():
        if changes.get(key) is not None:
            _assign(values, other, None, kind)
    for key, value in changes.items():
        _assign(values, key, value, kind)
    return validated(kind, values)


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
    """The plain values of a YAML file."""
    return without_words(_read(path))


def read_yaml(path: Path) -> ConfigContainer:
    """Reads a Bridge config. Its `task` decides which keys it may have."""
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
