"""An earlier path of `bridge.models.vlm`."""
