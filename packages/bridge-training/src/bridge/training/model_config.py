"""The sections of a run's settings that say how its model is built, divided and updated."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from bridge.settings import Location, Section

MAX_LORA_RANK = 1 << 14
MAX_GROUP_SIZE = 4096

type Precision = Literal["fp32", "bf16"]
type Switch = Literal["auto"] | bool


class ModelConfig(Section):
    source: Location | None = None
    """A Hub name, or a folder with `config.json`, a tokenizer and safetensors weights."""
    revision: str | None = None
    """A Hub branch, tag or commit."""
    init: Literal["source", "random"] = "source"
    """`random` keeps the source's config and tokenizer and draws new weights from `train.seed`."""
    layers: PositiveInt | None = None
    """Keep only this many of the first layers."""
    precision: Precision | None = None
    """`bf16` keeps fp32 master weights and gradients; unset, it is chosen where the processor has bf16 instructions."""
    compile: Switch = "auto"
    """Compile the layers of a packed model; `auto` does so on GPUs, and on CPUs from 50M parameters."""
    plain_kernels: list[Literal["attention", "linear", "experts", "scan", "optimizer"]] = Field(default_factory=list)
    """Fast GPU kernels to replace with their slow, plain forms, as a list or joined by commas."""
    recompute: Literal["auto", "keep_attention"] | bool = False
    """Compute layers again in the backward pass, whole or all but attention; unset or `auto`, if a GPU needs it."""
    offload: Switch = "auto"
    """Recomputed layers' inputs and a frozen embedding wait in host memory; `auto` if a GPU has no room otherwise."""
    quantize: Literal["nf4"] | None = None
    """Under LoRA, hold frozen linear layers and experts in 4 bits; needs the `quantize` extra."""
    dropout: bool = True
    """`false` turns off any dropout or router noise that the source's config asks for."""
    backend: Literal["megatron", "te", "transformers"] | None = None
    """Unset, Megatron layers where the model has a family, and otherwise the transformers model itself."""
    fp8: Literal["rowwise", "tensorwise", "blockwise", "mxfp8"] | None = None
    """`rowwise` multiplies in FP8 with torch alone, in any model. The others are recipes of the `te` backend."""
    trust_remote_code: bool = False
    """Let the source's own Python code run."""
    add_tokens: list[str] = Field(default_factory=list)
    """New special tokens, as a list or joined by commas; under LoRA, the embedding and the head are then trained."""

    @property
    def wanted_recompute(self) -> Literal["auto", "keep_attention"] | bool:
        is_unset = self.recompute is False and "recompute" not in self.model_fields_set
        return "auto" if is_unset else self.recompute

    @field_validator("add_tokens", "plain_kernels", mode="before")
    @classmethod
    def _split_commas(cls, tokens: Any) -> Any:
        return [token.strip() for token in tokens.split(",")] if isinstance(tokens, str) else tokens or []

    @field_validator("add_tokens")
    @classmethod
    def _distinct_tokens(cls, tokens: list[str]) -> list[str]:
        if not all(token.strip() and token.isprintable() for token in tokens):
            raise ValueError("a token is empty, or holds a character that cannot be printed")
        if len(set(tokens)) < len(tokens):
            raise ValueError("a token is listed twice")
        return tokens

    @property
    def uses_engine_fp8(self) -> bool:
        return self.fp8 not in (None, "rowwise")

    @model_validator(mode="after")
    def _fp8_needs_te(self) -> Self:
        if self.fp8 == "rowwise" and (self.backend == "te" or self.quantize):
            raise ValueError("model.fp8=rowwise combines with neither model.backend=te nor model.quantize")
        if self.uses_engine_fp8 and self.backend != "te":
            raise ValueError(f"model.fp8={self.fp8} needs model.backend=te, and model.fp8=rowwise does not")
        return self

    @model_validator(mode="after")
    def _memory_settings_agree(self) -> Self:
        if self.offload is True and self.wanted_recompute is False:
            raise ValueError("model.offload moves what recomputed layers keep, so it needs model.recompute=true")
        if self.backend == "te" and (self.quantize or self.offload is True or self.recompute == "keep_attention"):
            raise ValueError(
                "model.backend=te takes no model.quantize, model.offload or model.recompute=keep_attention"
            )
        return self


class OptimizerConfig(Section):
    lr: NonNegativeFloat = 5e-5
    """AdamW's peak learning rate."""
    min_lr: NonNegativeFloat = 0.0
    """Where decay would arrive one step after the last."""
    schedule: Literal["constant", "linear", "cosine", "cosine_restarts", "wsd"] = "constant"
    """What follows the warm-up; `wsd` is constant, then linear."""
    warmup_steps: NonNegativeInt = 0
    """Step k of these uses k / `warmup_steps` of the peak."""
    warmup_share: float = Field(default=0.0, ge=0, le=1)
    """The warm-up as a part of the run instead, rounded up to whole steps."""
    warmup_from_zero: bool = False
    """Step k uses (k - 1) / `warmup_steps`, as in transformers."""
    cycles: PositiveFloat | None = None
    """Periods of `cosine`, or descents of `cosine_restarts`; unset, one descent."""
    decay_share: float = Field(default=0.2, gt=0, le=1)
    """The part of the run in which `wsd` decays."""
    weight_decay: NonNegativeFloat = 0.0
    """Spares norms, biases and other one-dimensional parameters."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """The decay of Adam's two moments."""
    eps: PositiveFloat = 1e-8
    """Added to Adam's denominator."""
    clip: NonNegativeFloat | None = 1.0
    """The largest gradient norm; 0 or `null` for no clipping."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.min_lr > self.lr:
            raise ValueError("optimizer.min_lr is above optimizer.lr")
        if self.warmup_steps and self.warmup_share:
            raise ValueError("set optimizer.warmup_steps or optimizer.warmup_share, not both")
        if self.cycles and not self.schedule.startswith("cosine"):
            raise ValueError("optimizer.cycles needs the schedule cosine or cosine_restarts")
        return self


class ParallelConfig(Section):
    tensor: PositiveInt = Field(default=1, le=MAX_GROUP_SIZE)
    """Ranks that share each weight matrix, with sequence parallelism."""
    pipeline: PositiveInt = Field(default=1, le=MAX_GROUP_SIZE)
    """Stages that the layers are divided into."""
    context: PositiveInt = Field(default=1, le=MAX_GROUP_SIZE)
    """Ranks that share each pack."""
    expert: PositiveInt = Field(default=1, le=MAX_GROUP_SIZE)
    """Ranks that share the experts."""
    shard: bool = False
    """Divide the weights and their gradients over the data-parallel ranks too, as FSDP and ZeRO-3 do."""
    stage_layers: list[PositiveInt] | None = None
    """The number of layers on each stage; unset, even."""
    overlap: Switch = "auto"
    """Reduce gradients during the backward pass; `auto` does so on GPUs."""

    @model_validator(mode="after")
    def _one_count_per_stage(self) -> Self:
        if self.stage_layers is not None and len(self.stage_layers) != self.pipeline:
            raise ValueError(f"parallel.stage_layers needs one count for each of the {self.pipeline} pipeline stages")
        return self

    @property
    def ranks_per_replica(self) -> int:
        return self.tensor * self.pipeline * self.context


class LoraConfig(Section):
    rank: PositiveInt | None = Field(default=None, le=MAX_LORA_RANK)
    """Setting it turns LoRA on; up to 16,384."""
    alpha: PositiveFloat | None = None
    """The update is scaled by `alpha / rank`; unset, twice the rank."""
    targets: list[str] | None = Field(default=None, min_length=1)
    """Hugging Face names, as a list or joined by commas; unset, `all-linear`; `experts` adds the routed experts."""
    expert_rank: PositiveInt | None = Field(default=None, le=MAX_LORA_RANK)
    """Of each routed expert's adapter, with the same scale as the others; unset, `rank`."""
    train_whole: list[str] = Field(default_factory=list)
    """Modules to train in full beside the adapters, such as `lm_head,norm`: PEFT's `modules_to_save`."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """On the adapter's input."""
    dora: bool = False
    """Train a magnitude for each output as well; takes no dropout."""
    adapter: Location | None = None
    """A PEFT adapter's folder to start from, in place of rank, alpha, targets and dora."""

    @field_validator("targets", mode="before")
    @classmethod
    def _split_commas(cls, targets: Any) -> Any:
        return [name.strip() for name in targets.split(",")] if isinstance(targets, str) else targets

    @field_validator("train_whole", mode="before")
    @classmethod
    def _split_modules(cls, modules: Any) -> Any:
        return [name.strip() for name in modules.split(",")] if isinstance(modules, str) else modules or []

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        shaping = self.rank or self.alpha or self.targets or self.dora or self.expert_rank or self.train_whole
        if self.adapter and shaping:
            raise ValueError(
                "lora.adapter brings its own rank, alpha, targets, dora and train_whole; leave those unset"
            )
        if not self.enabled and (shaping or self.dropout):
            raise ValueError("set lora.rank to turn LoRA on")
        if self.dora and self.dropout:
            raise ValueError("lora.dropout is not supported with lora.dora")
        return self

    @property
    def enabled(self) -> bool:
        return bool(self.rank or self.adapter)
