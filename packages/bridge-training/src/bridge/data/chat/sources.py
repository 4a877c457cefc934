"""Which template a run uses: a file, one of the common ones by name, or the tokenizer's own."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from bridge.data.config import DataConfig
from bridge.errors import ConfigError, did_you_mean
from bridge.settings import user_path

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

NAMED_TEMPLATES = {path.stem: path for path in sorted(Path(__file__).with_name("templates").glob("*.jinja"))}
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)
"""For tokenizers that come without a template."""

_NEEDED_TOKENS = re.compile(r"\{#- Needs the tokens: (.*?) -#\}")


def _named_template(name: str, tokenizer: "PreTrainedTokenizerFast") -> str:
    source = NAMED_TEMPLATES[name].read_text("utf-8")
    needed = " ".join(_NEEDED_TOKENS.findall(source)).split()
    missing = [token for token in needed if token not in tokenizer.get_added_vocab()]
    if missing:
        listed = ", ".join(f'"{token}"' for token in missing)
        raise ConfigError(
            f"data.chat_template={name} needs tokens that this tokenizer lacks. Add 'model.add_tokens=[{listed}]'."
        )
    return source


def chat_template_source(tokenizer: "PreTrainedTokenizerFast", config: DataConfig, tools: bool = False) -> str:
    """The Jinja source of a run's template. `tools` picks the tokenizer's one for chats with tools, if it has one."""
    if config.chat_template is None:
        if tokenizer.chat_template is None:
            return PLAIN_TEMPLATE
        return tokenizer.get_chat_template(tools=[] if tools else None)
    path = user_path(config.chat_template)
    if config.chat_template in NAMED_TEMPLATES and not path.is_file():
        return _named_template(config.chat_template, tokenizer)
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        advice = did_you_mean(config.chat_template, NAMED_TEMPLATES)
        raise ConfigError(f"data.chat_template should be a Jinja file ({error}) or a name. {advice}") from None
