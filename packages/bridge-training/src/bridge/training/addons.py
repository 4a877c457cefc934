"""Parts of other Bridge packages that the engine calls without importing, found under `bridge.addons`."""

from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

from bridge.errors import ConfigError
from bridge.training.plugins import how_to_install

GROUP = "bridge.addons"


def find_addon(name: str) -> Callable[..., Any] | None:
    installed = entry_points(group=GROUP)
    return installed[name].load() if name in installed.names else None


def require_addon(name: str, package: str) -> None:
    if name not in entry_points(group=GROUP).names:
        raise ConfigError(f"{name} {how_to_install(package)}")


def load_addon(name: str, package: str) -> Callable[..., Any]:
    require_addon(name, package)
    addon: Callable[..., Any] = entry_points(group=GROUP)[name].load()
    return addon
