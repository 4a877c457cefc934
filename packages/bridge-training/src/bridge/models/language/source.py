"""The Hugging Face model that a run starts from. Weights are fetched only when they are asked for."""

import copy
import hashlib
import json
import re
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from bridge.assembly.adapters import AdapterPlan
from bridge.assembly.files import ModelFiles, loading
from bridge.data.encoder import Encoder
from bridge.errors import ConfigError, ModelError, some_of
from bridge.models.language.architecture import Architecture
from bridge.models.language.config_files import CONFIG_FILE, native_type, read_config
from bridge.models.language.families import Family, find_family
from bridge.models.language.vocabulary import Growth, add_tokens
from bridge.nn.seeding import seeded
from bridge.nn.weights import Repeated, StoredWeights
from bridge.settings import user_path
from bridge.training.config import ModelConfig

GENERATION_FILE = "generation_config.json"
_LAYER_NUMBER = re.compile(r"\.(\d+)\.")
_NOISE = ("attention_dropout", "hidden_dropout", "router_jitter_noise")
_NOT_THE_MODEL = ("transformers_version", "dtype", "torch_dtype", "_name_or_path", "use_cache")

_MULTIMODAL_CLASSES = {
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForMultimodalLM": modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
}


class ModelSource:
    """A transformers model's config, tokenizer and weights, in a folder or on the Hub. Each is read on first use."""

    auto_class: str | None = None
    """The name of transformers' auto class. Unset, it suits the config, so that a multimodal model keeps its towers."""
    key = "model.source"
    """The setting that messages name."""
    untied: tuple[str, ...] = ()
    """The names of the embedding and the head, if the files have one tensor for both and the run has two."""

    def __init__(self, settings: ModelConfig) -> None:
        if settings.source is None:
            raise ConfigError("model.source is not set. Add model.source=NAME_OR_FOLDER.")
        self.settings = settings
        path = user_path(settings.source)
        if path.is_dir() and not (path / "config.json").is_file():
            hint = ""
            if (path / "adapter_config.json").exists():
                hint = " For an adapter, use lora.adapter."
            elif (path / "run.json").exists():
                hint = " To start from a run, export it first."
            raise ModelError(f"{self.key}: {path} has no config.json.{hint}")
        self.name = str(path)
        self.files = ModelFiles(settings.source, revision=settings.revision, key=self.key)
        self._options: dict[str, Any] = {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}

    @cached_property
    def _model_options(self) -> dict[str, Any]:
        """A model with a family gets Megatron's layers, whatever code it brings. Its tokenizer may still need that."""
        if not self.settings.trust_remote_code or self.settings.backend == "transformers":
            return self._options
        has_family = find_family(native_type(self.files.json(CONFIG_FILE))) is not None
        return self._options | {"trust_remote_code": not has_family}

    def _loading(self, what: str) -> AbstractContextManager[None]:
        return loading(self.key, f"the {what}", self.name, may_have_code=True)

    def file(self, name: str) -> Path | None:
        return self.files.file(name)

    @cached_property
    def config(self) -> Any:
        """The transformers config of the model that the run trains, with its added tokens and untied weights."""
        config = self._stored_config
        if self.growth is not None:
            config = copy.deepcopy(config)
            config.get_text_config().vocab_size = self.growth.size
        if self.untied:
            config = copy.deepcopy(config)
            config.tie_word_embeddings = False
            config.get_text_config().tie_word_embeddings = False
        return config

    @property
    def quantisation(self) -> dict[str, Any] | None:
        """The quantisation that the files were published in, if the run starts from them."""
        return self.files.quantisation if self.starts_from_files else None

    @property
    def tied_names(self) -> tuple[str, ...]:
        """The names of the embedding's weight, if it is also the head's."""
        table = getattr(self.skeleton.get_input_embeddings(), "weight", None)
        names = tuple(name for name, each in self.skeleton.named_parameters(remove_duplicate=False) if each is table)
        return names if len(names) > 1 else ()

    def untie_for(self, plan: AdapterPlan | None) -> None:
        """Gives the embedding and the head a tensor each, if the adapter plan trains them apart."""
        if plan is not None and plan.train_whole and plan.unties(self.tied_names):
            self.untied = self.tied_names
            for derived in ("config", "skeleton", "architecture", "weights", "_module_paths"):
                vars(self).pop(derived, None)

    @cached_property
    def _stored_config(self) -> Any:
        with self._loading("config"):
            config = read_config(self.name, **self._model_options)
            config.get_text_config()  # refuses a model with several
        if self.files.quantisation is not None:  # its weights are restored as they are read
            for part in (config, config.get_text_config()):
                vars(part).pop("quantization_config", None)
        elif getattr(config.get_text_config(), "quantization_config", None):
            raise ModelError(f"{self.name} is quantised in part. Train the unquantised model.")
        layers = self.settings.layers
        if layers is not None:
            text = config.get_text_config()
            if layers > text.num_hidden_layers:
                raise ConfigError(f"model.layers is {layers}, but {self.name} has {text.num_hidden_layers}.")
            for key in vars(text).keys() & {"layer_types", "layers_block_type"}:
                setattr(text, key, getattr(text, key)[:layers])
            text.num_hidden_layers = layers
        return config

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer, _ = self._tokenizer_and_new_ids
        return tokenizer

    @cached_property
    def growth(self) -> Growth | None:
        """What `model.add_tokens` does to the embedding and the head, if any of its tokens is new."""
        if not self.settings.add_tokens:
            return None
        _, new_ids = self._tokenizer_and_new_ids
        return Growth(self._stored_config.get_text_config().vocab_size, new_ids) if new_ids else None

    @cached_property
    def _tokenizer_and_new_ids(self) -> tuple[Any, range]:
        with self._loading("tokenizer"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.name, config=self._stored_config, **self._options
            )
        # Given no files, transformers makes up a tokenizer that knows only special tokens.
        if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
            raise ModelError(f"{self.name} has no tokenizer.json. Save the model's tokenizer beside it.")
        new_ids = add_tokens(tokenizer, self.settings.add_tokens) if self.settings.add_tokens else range(0)
        return tokenizer, new_ids

    @cached_property
    def family(self) -> Family | None:
        """The mapping onto Megatron's layers. None when the transformers model itself is trained."""
        if self.settings.backend == "transformers":
            return None
        is_stock = type(self.config).__module__.startswith("transformers.")
        family = find_family(self.config.model_type) if is_stock else None
        if family is None and self.settings.backend is not None:
            raise ModelError(
                f"model.backend={self.settings.backend} has no mapping for {self.config.model_type}. Leave it unset."
            )
        return family

    @cached_property
    def architecture(self) -> Architecture | None:
        if self.family is None:
            return None
        noisy = [key for key in _NOISE if getattr(self.config, key, 0)]
        if self.settings.dropout and noisy:
            raise ModelError(
                f"{self.name} has {noisy[0]}={getattr(self.config, noisy[0])}, which Megatron layers lack. "
                "Set model.dropout=false to train without it, or model.backend=transformers."
            )
        return self.family.architecture(self.config)

    @property
    def _auto_class(self) -> Any:
        if self.auto_class:
            return getattr(transformers, self.auto_class)
        if not self.config.is_encoder_decoder:
            for auto_class, model_classes in _MULTIMODAL_CLASSES.items():
                if model_classes.get(self.config.model_type) in (self.config.architectures or ()):
                    return getattr(transformers, auto_class)
        return transformers.AutoModelForCausalLM

    @property
    def _attention(self) -> dict[str, str]:
        """The option for eager attention, if the model has a soft cap. transformers' default ignores that."""
        is_capped = getattr(self.config.get_text_config(), "attn_logit_softcapping", None)
        return {"attn_implementation": "eager"} if is_capped else {}

    def new_model(self, dtype: torch.dtype) -> Any:
        """A transformers model with random weights, and a copy of the config."""
        with self._loading("model class"):
            options = {"dtype": dtype, "trust_remote_code": self._model_options["trust_remote_code"], **self._attention}
            return self._auto_class.from_config(copy.deepcopy(self.config), **options)

    @cached_property
    def skeleton(self) -> Any:
        """The transformers model with shapes and no values."""
        with torch.device("meta"):
            return self.new_model(torch.float32)

    @property
    def is_multimodal(self) -> bool:
        return self.config.get_text_config() is not self.config

    @cached_property
    def _module_paths(self) -> dict[Any, str]:
        return {module: path for path, module in self.skeleton.named_modules()}

    def whole_model_name(self, name: str) -> str:
        """A tensor's name in the whole multimodal model, from its name there or in the class for text alone."""
        if not self.is_multimodal or self.family:
            return name
        decoder = self._module_paths[self.skeleton.get_decoder().base_model]
        top, _, rest = name.partition(".")
        child = rest.partition(".")[0]
        is_text_only = top == "model" and not hasattr(getattr(self.skeleton, top, None), child)
        return f"{decoder}.{rest}" if is_text_only else name

    @property
    def starts_from_files(self) -> bool:
        return self.settings.init == "source"

    @property
    def frozen(self) -> set[str]:
        """Tensors that are not to be trained, by the names that the run gives them."""
        return set()

    @property
    def renaming(self) -> tuple[str, str] | None:
        """A prefix of stored names that transformers replaces on loading, and its replacement."""
        return self.family.loaded_prefix if self.family else None

    @cached_property
    def weights(self) -> StoredWeights:
        """The stored tensors, downloaded if need be."""
        if not self.untied or self.family is None:
            return self.files.weights
        embedding, head = (f"{self.family.names[key]}.weight" for key in ("embedding.word_embeddings", "output_layer"))
        return Repeated(self.files.weights, embedding, head)

    def generation_settings(self, chats: Encoder | None) -> dict[str, Any]:
        """The source's generation config. With `chats` it stops where their turns end, which a base model's do not."""
        with self._loading(GENERATION_FILE):
            stored = self.file(GENERATION_FILE)
            settings: dict[str, Any] = json.loads(stored.read_bytes()) if stored else {}
        stops = settings.get("eos_token_id", getattr(self.config.get_text_config(), "eos_token_id", None))
        if chats is not None:
            tokens = chats.stop_tokens(stops)
            stops = tokens[0] if len(tokens) == 1 else tokens or None
        return settings | {"eos_token_id": stops, "_from_model_config": False}

    def is_left_out(self, name: str) -> bool:
        """Whether a stored tensor is no part of the model being trained."""
        number = _LAYER_NUMBER.search(name)
        is_cut = self.settings.layers is not None and number is not None and int(number[1]) >= self.settings.layers
        return is_cut or name.endswith(("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the config and the weights, by which a run knows its source when it resumes."""
        stored = self.files.json("config.json")
        config = {key: value for key, value in stored.items() if key not in _NOT_THE_MODEL}
        weights = self.weights.fingerprint if self.settings.init == "source" else "random"
        return "sha256:" + hashlib.sha256(json.dumps([config, weights], sort_keys=True).encode()).hexdigest()

    def load_in_transformers(self, dtype: torch.dtype, seed: int = 0) -> Any:
        """The starting model in transformers' own class. `seed` decides the weights under `model.init=random`."""
        if self.settings.init == "random":
            with seeded(seed):
                return self.new_model(dtype)
        weights = self.weights  # with its messages about missing and damaged files
        model_class = self._auto_class
        place: str | None = self.name
        options = self._model_options
        if self.files.quantisation is not None:
            model_class = type(self.skeleton)
            place = None
            options = {"state_dict": {name: weights.tensor(name).to(dtype) for name in weights.shapes}}
        is_changed = self.growth is not None or bool(self.untied)
        with self._loading("weights"):
            loaded: Any = model_class.from_pretrained(
                place,
                config=copy.deepcopy(self._stored_config) if is_changed else self.config,
                dtype=dtype,
                use_safetensors=True,
                output_loading_info=True,
                **self._attention,
                **options,
            )
        model, report = loaded
        missing = sorted(report["missing_keys"])
        if missing:
            raise ModelError(f"{self.name} lacks weights that its config calls for: {some_of(missing)}.")
        unexpected = sorted(name for name in report["unexpected_keys"] if not self.is_left_out(name))
        if unexpected:
            raise ModelError(f"{self.name} has weights that its config does not explain: {some_of(unexpected)}.")
        if self.growth is not None:
            self.growth.apply(model)
        return model
