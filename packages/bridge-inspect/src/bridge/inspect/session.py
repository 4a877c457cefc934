"""One run's inspection, from the parsed features to the logged numbers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import nvdlfw_inspect.api as api
import torch.distributed as dist
from megatron.core import parallel_state
from nvdlfw_inspect.logging import MetricLogger
from torch import nn

from bridge.errors import ConfigError, did_you_mean, some_of
from bridge.inspect import history, library
from bridge.inspect.collector import Collector, Results, WatchedLayer
from bridge.inspect.features import FeatureSection, read_features
from bridge.inspect.shares import Shares
from bridge.settings import user_path
from bridge.training.callbacks.logger import LogFile
from bridge.training.checkpoint.folder import drop_steps_after
from bridge.training.config import TensorInspectConfig
from bridge.training.console import say


class _Facts(NamedTuple):
    """What other ranks need to know about a layer."""

    experts: int
    is_engine_layer: bool


def _from_all_ranks[T](value: T) -> list[T]:
    if not dist.is_initialized():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _is_main() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def _is_engine_layer(module: nn.Module | None) -> bool:
    return any(kind.__module__.startswith("transformer_engine") for kind in type(module).__mro__)


def _real_values(root: Any, module: nn.Module) -> Any:
    """How the model cuts padding from a tensor. One whose parts see different tokens has `real_values_of`."""
    if hasattr(root, "real_values_of"):
        return partial(root.real_values_of, module)
    return getattr(root, "real_values", None)


def _local_layers(model: list[nn.Module]) -> Iterator[WatchedLayer]:
    """The modules that have parameters of their own."""
    for chunk in model:
        root = getattr(chunk, "module", chunk)
        for module in chunk.modules():
            own = list(module.parameters(recurse=False))
            if own and hasattr(module, "name"):
                # An expert's rows are in no token order, so padding cannot be told apart there.
                per_token = _real_values(root, module) if getattr(own[0], "allreduce", True) else None
                yield WatchedLayer(str(module.name), [], getattr(module, "routed_experts", 0), module, per_token)


def _check_selects(section: FeatureSection, names: list[str]) -> None:
    place = f"tensor_inspect.features: the layers of {section.name}"
    for name in section.layers.exact_layer_names or ():
        if name not in names:
            raise ConfigError(
                f"{place} include {name}, which is no layer with parameters. {did_you_mean(name, names[:200])}"
            )
    if not any(map(section.layers.matches, names)):
        raise ConfigError(
            f"{place} match nothing. Layers count from 1 and have names like {some_of(names[1:] or names)}."
        )


def _check_engine_features(section: FeatureSection, engine_layers: list[str]) -> None:
    features = [feature for namespace, feature in section.others if namespace == library.ENGINE]
    if features and not any(map(section.layers.matches, engine_layers)):
        raise ConfigError(f"tensor_inspect.features: {features[0]} needs layers of model.backend=te.")


class InspectionSession:
    """Follows a training loop: it chooses layers, collects their statistics when due, and logs them."""

    def __init__(self, config: TensorInspectConfig) -> None:
        config.finalize()
        self._sections = read_features(config.features)
        self._folder = user_path(config.log_dir or ".")
        self._history = LogFile(self._folder / history.FILE)
        self._steps_done = config.init_training_step
        self._layers: list[WatchedLayer] = []
        self._collector: Collector | None = None
        self._reported_empty: set[str] = set()
        library.start(config, self._sections, self._folder)

    def attach(self, model: list[nn.Module], steps_done: int | None) -> None:
        """Names the model's layers, and starts to watch those that the features select."""
        if steps_done is not None:
            self._steps_done = steps_done
        api.initialize_training_step(self._steps_done + 1)  # steps count from 1, as in `metrics.jsonl`
        api.infer_and_assign_layer_names(model)
        if parallel_state.is_initialized():
            api.set_tensor_reduction_group(parallel_state.get_tensor_and_data_parallel_group())

        self._layers = self._selected_layers(model)
        self._shares = Shares(model)
        self._device = next(model[0].parameters()).device
        if _is_main():
            drop_steps_after(self._folder / history.FILE, self._steps_done)
        self._begin_step()

    def _selected_layers(self, model: list[nn.Module]) -> list[WatchedLayer]:
        """The selected layers of every rank, so that all ranks reduce the same table."""
        local = {layer.name: layer for layer in _local_layers(model)}
        own_facts = {name: _Facts(layer.experts, _is_engine_layer(layer.module)) for name, layer in local.items()}
        everywhere = {name: facts for of_rank in _from_all_ranks(own_facts) for name, facts in of_rank.items()}
        for section in self._sections:
            _check_selects(section, list(everywhere))
            _check_engine_features(section, [name for name, facts in everywhere.items() if facts.is_engine_layer])

        selected = []
        for name, facts in everywhere.items():
            layer = local.get(name) or WatchedLayer(name, [], facts.experts)
            for section in self._sections:
                if section.layers.matches(name):
                    logs_for_itself = facts.is_engine_layer and library.ENGINE in section.for_library
                    if not logs_for_itself:
                        layer.requests += section.requests
                    layer.plug_ins += library.plug_ins(section)
            if layer.requests or layer.plug_ins:
                selected.append(layer)
        return selected

    def _begin_step(self) -> None:
        step = self._steps_done + 1
        is_due = any(layer.plug_ins or any(r.is_due(step) for r in layer.requests) for layer in self._layers)
        self._collector = Collector(self._layers, step, self._shares, self._device) if is_due else None

    def before_update(self) -> None:
        """Reads the weights and gradients. Call it just before the optimizer's step."""
        if self._collector:
            self._collector.before_update()

    def step(self) -> None:
        """Logs what the step collected, and prepares the next. Call it after the optimizer's step."""
        if self._collector:
            self._log(self._collector)
        self._steps_done += 1
        api.step()
        self._begin_step()

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Logs the failed step that is repeated inside, whether or not it was due."""
        if self._collector:
            self._collector.unhook()
        self._collector = Collector(self._layers, self._steps_done + 1, self._shares, self._device, everything=True)
        yield
        self._log(self._collector)

    def _log(self, collector: Collector) -> None:
        results = collector.finish()
        step = self._steps_done + 1
        for role in sorted(collector.roles.difference(self._reported_empty, *results.values())):
            self._reported_empty.add(role)
            say(f"Note: tensor_inspect has nothing to log for the {role} of the selected layers")
        if results and _is_main():
            self._history.append(history.line_of(step, results))
            for name, value in _scalars(results):
                MetricLogger.log_scalar(name, value, step)

    def close(self) -> None:
        if self._collector:
            self._collector.unhook()
        library.stop()


def _scalars(results: Results) -> Iterator[tuple[str, Any]]:
    for layer, roles in results.items():
        for role, values in roles.items():
            for statistic, value in values.items():
                name = f"{layer}_{role}_{statistic}"
                if isinstance(value, list):
                    yield f"{name}_min", min(value)
                    yield f"{name}_max", max(value)
                else:
                    yield name, value
