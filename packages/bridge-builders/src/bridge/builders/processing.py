"""Tokenizers and processors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from transformers import AutoProcessor, AutoTokenizer, PreTrainedTokenizerBase, ProcessorMixin

from bridge.assembly.files import why_not_loaded
from bridge.builders.configs import ModelParams
from bridge.builders.errors import OumiConfigError, UnusableModelError, warn
from bridge.builders.families import FamilyDefaults, defaults_of
from bridge.builders.templates import build_chat_template
from bridge.errors import UserError
from bridge.settings import user_path

IGNORE_INDEX = -100
LENGTH_WAS_SET = "_bridge_length_was_set"
"""Marks a tokenizer whose `model_max_length` is the config's, since a trainer does not see the `model` section."""


def located(name: str) -> str:
    return str(user_path(name)) if name.startswith("~") else name


@contextmanager
def loading(what: str, name: str, may_be_on_hub: bool = True) -> Iterator[None]:
    try:
        yield
    except (UserError, ImportError):
        raise
    except Exception as error:  # transformers, the Hub client and the tokenizers each have their own kinds
        if "trust_remote_code" in str(error):
            raise UnusableModelError(
                f"{name} needs its own Python code to run. If you trust it, set model.trust_remote_code=true."
            ) from None
        reason = why_not_loaded(error, name if may_be_on_hub else None)
        raise UnusableModelError(f"Cannot load the {what} of {name}. {reason}") from error


def _choose_pad_token(
    tokenizer: Any, params: ModelParams, defaults: FamilyDefaults, notify: Callable[[str], None]
) -> None:
    vocabulary = tokenizer.get_vocab()
    token = params.tokenizer_pad_token
    if token is not None:
        if token not in vocabulary:
            notify(f"model.tokenizer_pad_token: {token} is new to the tokenizer, so the model may have no row for it")
        tokenizer.add_special_tokens({"pad_token": token})
    elif tokenizer.pad_token is None and defaults.pad_token in vocabulary:
        tokenizer.pad_token = defaults.pad_token


def _choose_template(
    tokenizer: Any, params: ModelParams, defaults: FamilyDefaults, notify: Callable[[str], None]
) -> None:
    name = params.chat_template or defaults.chat_template or "auto"
    if name.lower() != "auto":
        tokenizer.chat_template = build_chat_template(name)
    elif defaults.sees_images:  # the one that knows images is often kept with the processor
        stored, _ = ProcessorMixin.get_processor_dict(located(params.model_name), revision=params.model_revision)
        tokenizer.chat_template = stored.get("chat_template") or tokenizer.chat_template
    if tokenizer.chat_template is None:
        tokenizer.chat_template = build_chat_template(defaults.fallback_template)
        notify(f"the tokenizer has no chat template, so any chats get the one named {defaults.fallback_template}")


def load_tokenizer(params: ModelParams, notify: Callable[[str], None]) -> Any:
    """May have no pad token, which Bridge's own loop does not need."""
    name = located(params.tokenizer_name or params.model_name)
    if params.tokenizer_kwargs.get("trust_remote_code") and not params.trust_remote_code:
        raise OumiConfigError("model.tokenizer_kwargs cannot allow remote code. Set model.trust_remote_code.")
    defaults = defaults_of(located(params.model_name), params.model_revision)
    derived = {
        "trust_remote_code": params.trust_remote_code,
        "revision": None if params.tokenizer_name else params.model_revision,
        "model_max_length": params.model_max_length,
        "padding_side": defaults.padding_side,
    }
    options = {key: value for key, value in derived.items() if value is not None} | params.tokenizer_kwargs
    with loading("tokenizer", name):
        tokenizer = AutoTokenizer.from_pretrained(name, **options)
        # Given no files, transformers makes up a tokenizer that knows only special tokens.
        if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
            raise UnusableModelError(f"{name} has no tokenizer. Save one there, or set model.tokenizer_name.")
        _choose_pad_token(tokenizer, params, defaults, notify)
        _choose_template(tokenizer, params, defaults, notify)
    setattr(tokenizer, LENGTH_WAS_SET, "model_max_length" in options)
    return tokenizer


def build_tokenizer(model_params: ModelParams) -> PreTrainedTokenizerBase:
    """The model's tokenizer, with a pad token and a chat template."""
    tokenizer = load_tokenizer(model_params, warn)
    if tokenizer.pad_token is None:
        raise UnusableModelError(
            f"The tokenizer of {model_params.model_name} has no pad token. "
            f"Set model.tokenizer_pad_token, for example to {tokenizer.eos_token!r}."
        )
    return tokenizer


def build_processor(
    processor_name: str,
    tokenizer: PreTrainedTokenizerBase,
    *,
    trust_remote_code: bool = False,
    processor_kwargs: dict[str, Any] | None = None,
    model_revision: str | None = None,
) -> Any:
    """The model's transformers processor, around `tokenizer` and with its chat template."""
    if not processor_name:
        raise OumiConfigError("processor_name is empty. It is usually the model's name.")
    options = {"revision": model_revision, **(processor_kwargs or {}), "trust_remote_code": trust_remote_code}
    with loading("processor", processor_name):
        processor = AutoProcessor.from_pretrained(located(processor_name), **options)
    if not isinstance(processor, ProcessorMixin):
        raise UnusableModelError(f"{processor_name} has no processor. A text model needs only its tokenizer.")
    vars(processor).update(
        tokenizer=tokenizer,
        chat_template=tokenizer.chat_template or processor.chat_template,
        processor_name=processor_name,
        label_ignore_index=IGNORE_INDEX,
    )
    return processor
