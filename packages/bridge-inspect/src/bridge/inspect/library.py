"""Starts and stops nvdlfw-inspect, and sends statistics to its loggers."""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import nvdlfw_inspect.api as api
from nvdlfw_inspect.config_manager import ConfigManager
from nvdlfw_inspect.logging import BaseLogger, MetricLogger, wrap_tensorboard_writer
from nvdlfw_inspect.registry import Registry

from bridge.errors import ConfigError
from bridge.inspect.features import FeatureSection
from bridge.training.config import TensorInspectConfig, transformer_engine_features

ENGINE = "transformer_engine"
_LOGGERS = ("nvdlfw_inspect", "Default Statistics")


def start(config: TensorInspectConfig, sections: list[FeatureSection], log_dir: Path) -> None:
    """Starts nvdlfw-inspect with these features, and turns its failures into one clear message."""
    engine = transformer_engine_features()
    for namespace, feature in (key for section in sections for key in section.others):
        if namespace == ENGINE and engine is None:
            raise ConfigError(
                f"tensor_inspect.features: {feature} needs Transformer Engine. Without it, use LogTensorStats."
            )
    folders = list(dict.fromkeys([engine or str(Path(__file__).with_name("stand_in")), *(config.feature_dirs or ())]))
    missing = [folder for folder in folders if not Path(folder).is_dir()]
    if missing:
        raise ConfigError(f"tensor_inspect.feature_dirs: {missing[0]} is not a folder.")
    try:
        with patch.dict(os.environ, NVDLFW_INSPECT_ENABLE_LOG_OVERWRITE="0"):  # or resuming would empty the logs
            features = {section.name: section.for_library for section in sections}
            api.initialize(
                features, folders, None, str(log_dir), config.init_training_step, default_logging_enabled=True
            )
    except BaseException as error:
        stop()
        if isinstance(error, SystemExit):
            raise ConfigError("tensor_inspect.feature_dirs: a plug-in failed to import.") from None
        if isinstance(error, AssertionError | OSError):
            raise ConfigError(f"tensor_inspect: {str(error).removeprefix('[NVDLFW INSPECT ERROR] ')}") from None
        raise
    # It also prints advice on its own way of reducing, which is not used here.
    logger = logging.getLogger(_LOGGERS[0])
    logger.handlers = [handler for handler in logger.handlers if isinstance(handler, logging.FileHandler)]


def stop() -> None:
    """Stops the library and closes its files, so that a later run can start it again. Safe after a failed start."""
    try:
        api.end_debug()
    finally:
        ConfigManager.reset()
        Registry.reset()
        MetricLogger.enabled_loggers.clear()
        for logger in map(logging.getLogger, _LOGGERS):
            for handler in list(logger.handlers):
                logger.removeHandler(handler)
                handler.close()


def plug_ins(section: FeatureSection) -> list[Callable[..., Any]]:
    """The section's custom features, each ready to take a tensor."""
    calls: list[Callable[..., Any]] = []
    for (namespace, name), options in section.others.items():
        if namespace != ENGINE:
            feature = Registry.data[namespace].features[name]
            if not hasattr(feature, "inspect_tensor"):
                raise ConfigError(
                    f"tensor_inspect.features: {name} has no inspect_tensor method, so nothing would call it."
                )
            calls.append(partial(feature.inspect_tensor, options))
    return calls


class _WandbSink(BaseLogger):
    def __init__(self, run: Any) -> None:
        self._run = run

    def log_scalar(self, name: str, value: float, iteration: int, **_: Any) -> None:
        self._run.log({name: value}, step=iteration)


def attach_sinks(tensorboard: Any | None, wandb: Any | None) -> None:
    """Has the library log each statistic to a TensorBoard writer and a W&B run too. Either may be None."""
    if tensorboard is not None:
        MetricLogger.add_logger(wrap_tensorboard_writer(tensorboard))
    if hasattr(wandb, "log"):
        MetricLogger.add_logger(_WandbSink(wandb))
