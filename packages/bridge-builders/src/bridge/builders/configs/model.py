"""The `model` and `peft` sections."""

from dataclasses import dataclass, field
from enum import auto
from typing import TYPE_CHECKING, Any

from bridge.builders.configs.base import Choice, Params, with_numbers
from bridge.builders.errors import OumiConfigError
from bridge.errors import did_you_mean

if TYPE_CHECKING:
    import torch

DTYPES = {
    "auto": "auto",
    **dict.fromkeys(("f64", "float64", "double"), "float64"),
    **dict.fromkeys(("f32", "fp32", "float32", "float"), "float32"),
    **dict.fromkeys(("bf16", "bfloat16"), "bfloat16"),
    **dict.fromkeys(("f16", "fp16", "float16", "half"), "float16"),
}


@dataclass
class ModelParams(Params):
    model_name: str = ""
    adapter_model: str | None = None
    tokenizer_name: str | None = None
    tokenizer_pad_token: str | None = None
    tokenizer_kwargs: dict[str, Any] = field(default_factory=dict)
    processor_kwargs: dict[str, Any] = field(default_factory=dict)
    model_max_length: int | None = None
    load_pretrained_weights: bool = True
    trust_remote_code: bool = False
    torch_dtype_str: str = "auto"
    compile: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    attn_implementation: str | None = None
    device_map: str | None = "auto"
    model_kwargs: dict[str, Any] = field(default_factory=dict)
    enable_liger_kernel: bool = False
    freeze_layers: list[str] = field(default_factory=list)
    model_revision: str | None = None
    adapter_trainable: bool = False
    text_only: bool = False
    shard_for_eval: bool = False
    tool_call_parser: str | None = None

    def _check(self) -> None:
        self._within(1, names="model_max_length")
        self.model_name = str(self.model_name)
        self.model_kwargs = with_numbers(self.model_kwargs)
        if self.torch_dtype_str not in DTYPES:
            advice = did_you_mean(self.torch_dtype_str, DTYPES)
            raise OumiConfigError(f"torch_dtype_str is {self.torch_dtype_str!r}, which is no dtype. {advice}")

    def _check_late(self) -> None:
        if not self.model_name:
            raise OumiConfigError("model.model_name is not set. Give a Hub name, a folder or a registered model.")

    @property
    def torch_dtype(self) -> "torch.dtype | None":
        """None leaves it to the model's files."""
        import torch

        return getattr(torch, DTYPES[self.torch_dtype_str], None)


class PeftSaveMode(Choice):
    ADAPTER_ONLY = auto()
    ADAPTER_AND_BASE_MODEL = auto()
    MERGED = auto()


class LoraWeightInitialization(Choice):
    DEFAULT = auto()
    RANDOM = auto()
    GAUSSIAN = auto()
    EVA = auto()
    PISSA = auto()
    OLORA = auto()
    LOFTQ = auto()
    PISA = "pissa"  # as Oumi spells it


@dataclass
class PeftParams(Params):
    lora_r: int = 8
    lora_alpha: int | float = 8
    lora_dropout: float = 0.0
    lora_target_modules: list[str] | None = None
    lora_exclude_modules: list[str] | None = None
    lora_target_parameters: list[str] | None = None
    lora_modules_to_save: list[str] | None = None
    lora_bias: str = "none"
    lora_init_weights: LoraWeightInitialization = LoraWeightInitialization.DEFAULT
    q_lora: bool = False
    q_lora_bits: int = 4
    bnb_4bit_quant_type: str = "fp4"
    bnb_4bit_quant_storage: str = "uint8"
    bnb_4bit_compute_dtype: str = "float32"
    peft_save_mode: PeftSaveMode = PeftSaveMode.ADAPTER_ONLY
    lora_task_type: str = "CAUSAL_LM"
    use_bnb_nested_quant: bool = False
    llm_int8_skip_modules: list[str] | None = None

    def _check(self) -> None:
        self._within(1, names="lora_r")
        self._within(0, 1, names="lora_dropout")
        if self.lora_bias not in ("none", "all", "lora_only"):
            raise OumiConfigError(f"lora_bias is {self.lora_bias!r}. Choose from: none, all, lora_only.")
        if self.q_lora_bits not in (4, 8):
            raise OumiConfigError(f"q_lora_bits is {self.q_lora_bits}, but should be 4 or 8.")
