"""Add-ons: installed packages that attach callbacks to every run, through the entry point group `bridge.addons`.

An entry is a function of the run's config, its `Runtime` and its `RunFolder`. It returns a context manager that gives
a list of callbacks, which is empty if the config does not ask for the add-on. Every rank enters it before the model is
built, and leaves it when the run ends.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from bridge.training import plugins

if TYPE_CHECKING:
    from bridge.training.callbacks import Callback
    from bridge.training.checkpoint.folder import RunFolder
    from bridge.training.config import ConfigContainer
    from bridge.training.runtime.distributed import Runtime

GROUP = "bridge.addons"


def require_addons(config: ConfigContainer) -> None:
    """A config section that is `enabled` needs the add-on of the same name."""
    for name, section in config:
        if getattr(section, "enabled", False):
            plugins.refuse_if_not_installed(GROUP, name, subject=name)


@contextmanager
def attached(config: ConfigContainer, runtime: Runtime, folder: RunFolder) -> Iterator[list[Callback]]:
    """The callbacks of all installed add-ons."""
    with ExitStack() as held:
        callbacks: list[Callback] = []
        for attach in plugins.offered(GROUP):
            callbacks += held.enter_context(attach(config, runtime, folder))
        yield callbacks
