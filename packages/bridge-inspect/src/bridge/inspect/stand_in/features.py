"""Lets configs written for Transformer Engine load without it.

The library runs this file at each start. Bridge's hooks then act on the parsed config, so the
namespace only has to exist.
"""

from typing import Any

from nvdlfw_inspect.base import BaseNamespaceAPI
from nvdlfw_inspect.registry import Registry


@Registry.register_namespace_api(namespace="transformer_engine")
class Namespace(BaseNamespaceAPI):
    def input_assertions_hook(self, api_name: str, **kwargs: Any) -> None:
        pass

    def output_assertions_hook(self, api_name: str, ret: Any, **kwargs: Any) -> None:
        pass

    def routing_condition(self, api_name: str, config: Any, *_: Any, **kwargs: Any) -> tuple[bool, Any]:
        return True, config

    def is_multiple_feature_invocation_allowed(self, api_name: str) -> bool:
        return True


@Registry.register_feature(namespace="transformer_engine")
class LogTensorStats:
    """Statistics of a layer's tensors, merged over micro-batches and ranks."""
