"""The sections of a run's settings that say how its model is built, divided and updated."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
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


def _split_commas(names: Any) -> Any:
    return [name.strip() for name in names.split(",")] if isinstance(names, str) else names or []


def _distinct_tokens(tokens: list[str]) -> list[str]:
    if not all(token.strip() and token.isprintable() for token in tokens):
        raise ValueError("a token is empty, or holds a character that cannot be printed")
    if len(set(tokens)) < len(tokens):
        raise ValueError("a token is listed twice")
    return tokens


NewTokens = Annotated[list[str], BeforeValidator(_split_commas), AfterValidator(_distinct_tokens)]

KernelName = Literal["attention", "cudnn", "linear", "experts", "scan", "optimizer"]
KernelNames = Annotated[list[KernelName], BeforeValidator(_split_commas)]


class ModelConfig(Section):
    """Which model a run starts from, and how it is held in memory."""

    source: Location | None = None
    """The model to start from: a Hub name, or a folder with `config.json`, a tokenizer and safetensors weights."""
    revision: str | None = None
    """The branch, tag or commit of a model on the Hub."""
    init: Literal["source", "random"] = "source"
    """`source` loads the model's weights. `random` trains from scratch, with only its config and tokenizer."""
    layers: PositiveInt | None = None
    """Keep only the model's first N layers, for a quick trial."""
    precision: Precision | None = None
    """`bf16` is mixed precision, with master weights and gradients in fp32. Default: `bf16` where the processor has
    bf16 instructions, else `fp32`."""
    compile: Switch = "auto"
    """Run the layers of a packed model through `torch.compile`. `auto` does so on GPUs, and on CPUs from 50M
    parameters."""
    plain_kernels: KernelNames = Field(default_factory=list)
    """Fast GPU kernels to replace with their slow, plain forms, as a list or joined by commas. A run asks for this if a
    kernel fails its comparison at start-up."""
    recompute: Literal["auto", "keep_attention"] | bool = False
    """Activation checkpointing: saves memory by running each layer again in the backward pass. `keep_attention` runs
    all but attention again. Left out or `auto`, it is turned on if the GPU needs it."""
    offload: Switch = "auto"
    """Save GPU memory by keeping recomputed layers' inputs and a frozen embedding in CPU memory. `auto` does so if the
    run would not fit otherwise."""
    quantize: Literal["nf4"] | None = None
    """QLoRA: hold the frozen linear layers and experts in 4 bits. Needs LoRA and the `quantize` extra."""
    dropout: bool = True
    """`false` turns off any dropout or router noise that the model's config asks for."""
    backend: Literal["megatron", "te", "transformers"] | None = None
    """Whose layers run: Megatron's, Transformer Engine's (`te`) or transformers' own. Default: Megatron's for the model
    types that Bridge maps to them, else transformers'."""
    fp8: Literal["rowwise", "tensorwise", "blockwise", "mxfp8"] | None = None
    """Multiply matrices in FP8. `rowwise` works for any model, with torch alone. The others need `model.backend=te`."""
    trust_remote_code: bool = False
    """Allow Python code that comes with the model to run."""
    add_tokens: NewTokens = Field(default_factory=list)
    """Special tokens to add to the vocabulary, as a list or joined by commas. With LoRA, the embedding and the output
    head are then trained in full."""

    @property
    def wanted_recompute(self) -> Literal["auto", "keep_attention"] | bool:
        is_unset = self.recompute is False and "recompute" not in self.model_fields_set
        return "auto" if is_unset else self.recompute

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
    """AdamW and its learning rate schedule."""

    lr: NonNegativeFloat = 5e-5
    """The peak learning rate."""
    min_lr: NonNegativeFloat = 0.0
    """The learning rate that the schedule decays to."""
    schedule: Literal["constant", "linear", "cosine", "cosine_restarts", "wsd"] = "constant"
    """How the learning rate changes after the warm-up. `wsd` (warm-up, stable, decay) holds it, then decays
    linearly."""
    warmup_steps: NonNegativeInt = 0
    """The number of steps over which the learning rate rises linearly to its peak."""
    warmup_share: float = Field(default=0.0, ge=0, le=1)
    """The warm-up as a fraction of the run, such as 0.03, in place of `warmup_steps`. Rounded up to whole steps."""
    warmup_from_zero: bool = False
    """Give the first step a learning rate of 0, as transformers does, and not `lr / warmup_steps`."""
    cycles: PositiveFloat | None = None
    """The number of full waves of `cosine`, or of decays of `cosine_restarts`. Default: a single decay."""
    decay_share: float = Field(default=0.2, gt=0, le=1)
    """For `wsd`: the fraction of the run, at its end, over which the learning rate decays."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay. Norms, biases and other one-dimensional parameters get none."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """Adam's beta1 and beta2: how slowly its averages of the gradient and of its square change."""
    eps: PositiveFloat = 1e-8
    """Adam's epsilon, which keeps it from dividing by zero."""
    clip: NonNegativeFloat | None = 1.0
    """Gradient clipping: a gradient whose norm is larger is scaled down to this. 0 or `null` turns it off."""
    state: Precision = "fp32"
    """`bf16` saves 8 bytes for each trained weight: it keeps no fp32 master copy, and holds Adam's moments in bf16.
    Updates are rounded stochastically."""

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
    """How the model is divided over ranks. The ranks that are left over are used for data parallelism."""

    tensor: PositiveInt = Field(default=1, le=MAX_GROUP_SIZE)
    """Splits each weight matrix across this many GPUs (tensor parallelism, with sequence parallelism)."""
    pipeline: PositiveInt = Field(default=1, le=MAX_GROUP_SIZE)
    """Splits the layers into this many stages, each on its own GPUs (pipeline parallelism)."""
    context: PositiveInt = Field(default=1, le=MAX_GROUP_SIZE)
    """Splits long sequences across this many GPUs (Ulysses-style context parallelism)."""
    expert: PositiveInt = Field(default=1, le=MAX_GROUP_SIZE)
    """Splits the experts of a mixture-of-experts model across this many GPUs (expert parallelism)."""
    shard: bool = False
    """FSDP (ZeRO-3): each data-parallel GPU holds only a part of the weights and gradients."""
    stage_layers: list[PositiveInt] | None = None
    """The number of layers on each pipeline stage, such as `[14, 18]`. Default: an even split."""
    overlap: Switch = "auto"
    """Overlap communication with compute: reduce gradients during the backward pass, and gather weights during the next
    forward pass. `auto` does so on GPUs."""

    @model_validator(mode="after")
    def _one_count_per_stage(self) -> Self:
        if self.stage_layers is not None and len(self.stage_layers) != self.pipeline:
            raise ValueError(f"parallel.stage_layers needs one count for each of the {self.pipeline} pipeline stages")
        return self

    @property
    def ranks_per_replica(self) -> int:
        return self.tensor * self.pipeline * self.context


class LoraConfig(Section):
    """LoRA: the model is frozen, and small adapters beside its linear layers are trained."""

    rank: PositiveInt | None = Field(default=None, le=MAX_LORA_RANK)
    """The rank of the adapters, up to 16,384. Setting it turns LoRA on."""
    alpha: PositiveFloat | None = None
    """An adapter's output is scaled by `alpha / rank`. Default: twice the rank."""
    targets: list[str] | None = Field(default=None, min_length=1)
    """The layers that get adapters, by their Hugging Face names, such as `q_proj,v_proj`. Default: `all-linear`. Add
    `experts` for the routed experts of a mixture-of-experts model."""
    expert_rank: PositiveInt | None = Field(default=None, le=MAX_LORA_RANK)
    """The rank of the routed experts' adapters, which are scaled like the others. Default: `lora.rank`."""
    train_whole: list[str] = Field(default_factory=list)
    """Modules to train in full beside the adapters, such as `lm_head,norm`. PEFT calls this `modules_to_save`."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """The probability of dropout on each adapter's input."""
    dora: bool = False
    """Use DoRA, which also trains a magnitude for each output. It cannot be combined with `lora.dropout`."""
    adapter: Location | None = None
    """The folder of a PEFT adapter to go on training. It brings its own rank, alpha, targets and DoRA setting."""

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
