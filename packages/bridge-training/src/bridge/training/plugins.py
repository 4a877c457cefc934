"""Finds what installed packages offer through entry points. Each loads only when it is asked for."""

from collections.abc import Iterator
from importlib.metadata import entry_points
from typing import Any

# So that a missing recipe or task can be answered with the package to install.
PACKAGES = {
    **dict.fromkeys(("omni", "vlm"), "bridge-omni"),
    **dict.fromkeys(("wan", "flux", "diffusion"), "bridge-diffusion"),
    "bagel": "bridge-bagel",
    **dict.fromkeys(("oumi", "oumi-dpo", "oumi-vlm", "oumi-custom"), "bridge-builders"),
}


def how_to_install(package: str) -> str:
    return f"needs the package {package}. In a clone of Bridge: pip install packages/{package}"


def offered(group: str) -> Iterator[Any]:
    """Everything in a group, by name."""
    return (point.load() for point in sorted(entry_points(group=group), key=lambda point: point.name))
