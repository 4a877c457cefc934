"""An earlier path of `bridge.models.vlm.model`."""

from bridge.models.vlm.model import *  # noqa: F403
