"""A `Task` whose model comes off the assembly line."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection
from typing import TYPE_CHECKING

from torch import nn

from bridge.assembly.memory import estimate_host_memory, estimate_memory
from bridge.assembly.spec import ModelSpec
from bridge.nn.pieces import Layout
from bridge.training.runtime import hardware
from bridge.training.task import ModelSummary, Task

if TYPE_CHECKING:
    from bridge.training.runtime.distributed import Runtime


class ModelTask(Task):
    @property
    @abstractmethod
    def spec(self) -> ModelSpec: ...

    @property
    def model_copies(self) -> int:
        return 1

    @property
    def parameter_count(self) -> int:
        return self.spec.parameter_count

    @property
    def can_recompute(self) -> bool:
        return self.spec.can_recompute

    def resume_with(self, saved: Collection[str]) -> None:
        self.spec.resume_with(saved)

    def summary(self) -> ModelSummary:
        is_packed = self.spec.is_packed
        return ModelSummary(self.spec.trainable_parameters, is_packed and self.config.data.pack, can_compile=is_packed)

    def check_settings(self) -> list[str]:
        notices = self.spec.check(self.config)
        parallel = self.config.parallel
        if self.spec.overlap_problem is not None:
            if parallel.overlap is True:
                notices.append(
                    "parallel.overlap=true is turned off: it waits for every parameter's gradient, "
                    f"and {self.spec.overlap_problem}"
                )
            parallel.overlap = False
        return notices

    def prepare(self) -> list[str]:
        return self.check_settings()

    def build_model(self, runtime: Runtime) -> tuple[nn.Module, Layout]:
        from bridge.assembly.line import assemble  # megatron-core takes seconds to import

        return assemble(self.spec, self.config, runtime)

    def estimate_memory(self, ranks: int, pack_tokens: int) -> dict[str, int]:
        config, _ = hardware.resolve(self.config, self.parameter_count)
        return estimate_memory(self.spec, config, ranks, pack_tokens, self.model_copies)

    def estimate_host_memory(self, ranks: int, pack_tokens: int) -> int:
        config, _ = hardware.resolve(self.config, self.parameter_count)
        return estimate_host_memory(self.spec, config, ranks, pack_tokens, self.model_copies)
