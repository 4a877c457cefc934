"""An earlier path of `bridge.models.vlm.task`."""

from bridge.models.vlm.task import *  # noqa: F403
