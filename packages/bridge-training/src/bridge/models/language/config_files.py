"""Reads a model's `config.json` as it was released, and writes it back for the same readers.

transformers rewrites a config in its own latest keys. A server, an older transformers and the model's own code read
the released ones, such as `hybrid_override_pattern`. So an export keeps the source's file, and changes only the values
that the run changed.
"""

import copy
import json
import re
import shutil
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_relative_imports

from bridge.assembly.files import ModelFiles
from bridge.errors import ModelError

CONFIG_FILE = "config.json"
NEMOTRON_OMNI = "nemotron_h_omni"
_RELEASED_OMNI = re.compile(r"NemotronH_\w+_Omni_Reasoning_V3")
# By transformers' key for each part of Nemotron Omni: the key that it was released under, and its type in transformers.
_OMNI_PARTS = {
    "text_config": ("llm_config", "nemotron_h"),
    "vision_config": ("vision_config", "radio"),
    "audio_config": ("sound_config", "parakeet_encoder"),
}
_OWN_CLASS = re.compile(r"(\w+)\.\w+")
_NOT_SETTINGS = ("transformers_version", "_name_or_path", "auto_map", "model_type")

type Stored = dict[str, Any]


def native_type(stored: Stored) -> str:
    """What transformers calls the model, which may have been released before transformers had it."""
    kind = str(stored.get("model_type"))
    return NEMOTRON_OMNI if _RELEASED_OMNI.fullmatch(kind) else kind


def _part_key(stored: Stored, key: str) -> str:
    """The key under which `stored` has a part's config: transformers' own, or the one that it was released under."""
    released = _OMNI_PARTS[key][0] if key in _OMNI_PARTS else key
    return released if key not in stored and released in stored else key


def with_native_types(stored: Stored) -> Stored:
    """A copy of a stored config that transformers reads without the model's own code."""
    stored = copy.deepcopy(stored)
    if native_type(stored) != NEMOTRON_OMNI:
        return stored
    stored["model_type"] = NEMOTRON_OMNI
    for key, (_, kind) in _OMNI_PARTS.items():
        part = stored.get(_part_key(stored, key))
        if isinstance(part, dict):
            part["model_type"] = kind
    vision = stored.get("vision_config")
    if isinstance(vision, dict):  # transformers wants this in both places, and a release has it in one
        frames = vision.get("video_temporal_patch_size") or stored.get("video_temporal_patch_size") or 2
        vision["video_temporal_patch_size"] = frames
        stored["video_temporal_patch_size"] = frames
    return stored


def read_config(name: str, **options: Any) -> Any:
    """Loads a model's config, also from Nemotron Omni's released keys. `options` are those of `from_pretrained`."""
    stored, _ = transformers.PreTrainedConfig.get_config_dict(name, revision=options.get("revision"))
    if native_type(stored) != NEMOTRON_OMNI:
        return transformers.AutoConfig.from_pretrained(name, **options)
    if NEMOTRON_OMNI not in transformers.CONFIG_MAPPING:
        raise ModelError(f"{name} is a Nemotron Omni, which this version of transformers lacks. Upgrade it to 5.27.")
    return transformers.CONFIG_MAPPING[NEMOTRON_OMNI].from_dict(with_native_types(stored), name_or_path=name)


def _parts(config: Any) -> dict[str, Any]:
    return {key: part for key, part in vars(config).items() if isinstance(part, transformers.PreTrainedConfig)}


def _settings(config: Any) -> Stored:
    """A config's own values as JSON, without the configs of its parts."""
    values = json.loads(config.to_json_string(use_diff=False))
    return {key: value for key, value in values.items() if key not in (*_NOT_SETTINGS, *_parts(config))}


def _update(stored: Stored, read: Any, wanted: Any, add_keys: bool) -> None:
    """Changes `stored` so that transformers reads it as the `wanted` config. `read` is what it reads now."""
    before = _settings(read)
    after = _settings(wanted)
    changed = {key: value for key, value in after.items() if before.get(key) != value}
    for key in stored:
        name = "dtype" if key == "torch_dtype" else wanted.attribute_map.get(key, key)
        is_derived = name not in after and isinstance(getattr(type(wanted), name, None), property)
        if name in changed:
            stored[key] = changed[name]
        elif is_derived and isinstance(stored[key], str | int) and getattr(read, name) != getattr(wanted, name):
            stored[key] = getattr(wanted, name)
    if add_keys:
        stored |= changed

    for key, part in _parts(wanted).items():
        stored_part = stored.get(_part_key(stored, key))
        if isinstance(stored_part, dict):
            _update(stored_part, getattr(read, key), part, add_keys)
        elif add_keys and _settings(part) != _settings(getattr(read, key)):
            stored[key] = json.loads(part.to_json_string(use_diff=False))


def _code_files(files: ModelFiles, module: str, found: dict[str, Path | None]) -> None:
    """Adds a module's file to `found`, and those that it imports. They are read as text, and never run."""
    name = f"{module}.py"
    if name in found:
        return
    path = files.file(name)
    found[name] = path
    if path is None:
        return
    for imported in get_relative_imports(path):
        if imported.isidentifier():
            _code_files(files, imported, found)


def copy_own_code(stored: Stored, files: ModelFiles, folder: Path) -> None:
    """Copies the code that each `auto_map` in `stored` names, and removes any map whose code the source lacks."""
    for part in stored.values():
        if isinstance(part, dict):
            copy_own_code(part, files, folder)
    found: dict[str, Path | None] = {}
    for name in re.findall(r'"([^"]*)"', json.dumps(stored.get("auto_map"))):
        own = _OWN_CLASS.fullmatch(name)  # any other is in another repository
        if own:
            _code_files(files, own[1], found)
    present = {name: path for name, path in found.items() if path}
    if len(present) < len(found):
        del stored["auto_map"]
        return
    for name, path in present.items():
        shutil.copyfile(path, folder / name)


def _forget_quantisation(stored: Stored) -> None:
    """A quantised source's weights are restored as they are read, and are exported so."""
    stored.pop("quantization_config", None)
    for part in stored.values():
        if isinstance(part, dict):
            _forget_quantisation(part)


def write_config(config: Any, files: ModelFiles, folder: Path) -> None:
    """Writes `config`, which is that of `files` with a run's changes, in the keys that `files` has."""
    if not type(config).__module__.startswith("transformers."):
        config.save_pretrained(folder)  # its own class knows its keys, and copies its code
        return
    folder.mkdir(parents=True, exist_ok=True)
    stored = with_native_types(files.json(CONFIG_FILE))
    copy_own_code(stored, files, folder)
    _forget_quantisation(stored)

    def write() -> None:
        (folder / CONFIG_FILE).write_text(json.dumps(stored, indent=2, sort_keys=True) + "\n")

    # A new key is added only if changing the released ones was not enough.
    for add_keys in (False, True):
        write()
        _update(stored, read_config(str(folder), trust_remote_code=False), config, add_keys)
    write()
