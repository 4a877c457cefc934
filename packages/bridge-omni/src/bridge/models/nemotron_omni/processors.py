"""An earlier path of `bridge.models.vlm.processors`."""

from bridge.models.vlm.processors import *  # noqa: F403
