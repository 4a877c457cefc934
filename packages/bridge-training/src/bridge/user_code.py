"""Imports the functions and classes that a user names as `module:name` or `file.py:name`."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from bridge.errors import ConfigError
from bridge.settings import user_path


def _from_file(path: Path) -> ModuleType:
    name = f"bridge_user_code:{path.resolve()}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        sys.modules[name] = module  # dataclasses look their module up while it runs
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def load_object(name: str, key: str) -> Any:
    """Imports `module:name`, also from the working directory, or `file.py:name`. Messages start with `key`."""
    module_name, _, attribute = name.rpartition(":")
    if not (module_name and attribute):
        raise ConfigError(f"{key}: write {name} as module:name or file.py:name.")
    sys.path.append(str(Path.cwd()))
    try:
        is_file = module_name.endswith(".py")
        module = _from_file(user_path(module_name)) if is_file else importlib.import_module(module_name)
        return getattr(module, attribute)
    except Exception as error:  # whatever the module's own code raises
        raise ConfigError(f"{key}: {name} cannot be imported ({type(error).__name__}: {error}).") from None
    finally:
        sys.path.remove(str(Path.cwd()))


def load_function(name: str, key: str) -> Any:
    """Like `load_object`, for something that can be called."""
    function = load_object(name, key)
    if not callable(function):
        raise ConfigError(f"{key}: {name} is a {type(function).__name__}, and not a function or a class.")
    return function
