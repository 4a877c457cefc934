"""The chat templates that Oumi configs name. A message's content is a string, or a list of typed parts."""

from bridge.builders.errors import MissingFileError
from bridge.errors import did_you_mean

_BOS = "{{ bos_token or '' }}"
_EOS = "{{ eos_token }}"
_ROLE = "{{ message.role }}"
_WORDS = "{{ words(message) }}"
_NEWLINE = r"{{ '\n' }}"
_NO_IMAGES = "{{ raise_exception('This chat template takes text only.') }}"
_SYSTEM = "{% set system = messages[0] if messages[0].role == 'system' else none %}"
_ALTERNATING = """
    {% for message in messages[1 if system else 0:] %}
        {% if message.role != ('user' if loop.index0 is even else 'assistant') %}
            {{ raise_exception('Roles must alternate: user, assistant, user, ...') }}
        {% endif %}
    {% endfor %}
"""
_CHAT_ML_TURN = f"<|im_start|>{_ROLE}{_NEWLINE}{_WORDS}<|im_end|>{_NEWLINE}"
_CHAT_ML_REPLY = f"<|im_start|>assistant{_NEWLINE}"
_LLAVA_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)


def _either(condition: str, then: str, otherwise: str = "") -> str:
    return "{% if " + condition + " %}" + then + ("{% else %}" + otherwise if otherwise else "") + "{% endif %}"


def _template(turn: str, reply: str, opening: str = "", image: str = _NO_IMAGES) -> str:
    """`reply` is what ends a prompt. Lines are stripped and joined, so only an expression can write a newline."""
    text = "{{ part['text'] if 'text' in part else part['content'] }}"
    parts = "{% for part in message.content %}" + _either("part.type == 'text'", text, image) + "{% endfor %}"
    lines = [
        _SYSTEM,
        "{% set images = namespace(count=0) %}",
        "{% macro words(message) %}",
        _either("message.content is string", "{{ message.content }}", parts),
        "{% endmacro %}",
        *opening.splitlines(),
        "{% for message in messages %}" + turn + "{% endfor %}",
        _either("add_generation_prompt", reply),
    ]
    return "".join(line.strip() for line in lines)


_IS_REPLY = "message.role == 'assistant'"
_PLAIN_ROLE = "{{ message.role | upper }}{{ ': ' }}"
_QWEN_VL = _template(
    _CHAT_ML_TURN,
    _CHAT_ML_REPLY,
    opening=_either("not system", f"<|im_start|>system{_NEWLINE}You are a helpful assistant.<|im_end|>{_NEWLINE}"),
    image="<|vision_start|><|image_pad|><|vision_end|>",
)
_GEMMA_TURN = (
    "<start_of_turn>{{ 'model' if message.role == 'assistant' else message.role }}"
    + _NEWLINE
    + _either("system and loop.index0 == 1", r"{{ words(system) }}{{ '\n\n' }}")
    + f"{_WORDS}<end_of_turn>{_NEWLINE}"
)

TEMPLATES = {
    "chat_ml": _template(_CHAT_ML_TURN, _CHAT_ML_REPLY, opening=_ALTERNATING + _BOS),
    "qwen2-vl-instruct": _QWEN_VL,
    "qwen3-vl-instruct": _QWEN_VL,
    "internvl3": _template(_CHAT_ML_TURN, _CHAT_ML_REPLY, image=f"<IMG_CONTEXT>{_NEWLINE}"),
    "llama3-instruct": _template(
        f"<|start_header_id|>{_ROLE}<|end_header_id|>{_NEWLINE * 2}{_WORDS}<|eot_id|>",
        f"<|start_header_id|>assistant<|end_header_id|>{_NEWLINE * 2}",
        opening=_BOS,
        image="<|image|>",
    ),
    "gemma2-it": _template(
        _either("message.role != 'system'", _GEMMA_TURN), f"<start_of_turn>model{_NEWLINE}", _ALTERNATING + _BOS
    ),
    "phi3-instruct": _template(
        f"<|{_ROLE}|>{_NEWLINE}{_WORDS}<|end|>{_NEWLINE}",
        f"<|assistant|>{_NEWLINE}",
        image="{% set images.count = images.count + 1 %}<|image_{{ images.count }}|>" + _NEWLINE,
    ),
    "zephyr": _template(f"<|{_ROLE}|>{_NEWLINE}{_WORDS}{_EOS}{_NEWLINE}", f"<|assistant|>{_NEWLINE}", _ALTERNATING),
    "llava": _template(
        _either("message.role != 'system' or not loop.first", _PLAIN_ROLE) + _WORDS + " " + _either(_IS_REPLY, _EOS),
        "ASSISTANT: ",
        opening=_either("not system", f"{_LLAVA_SYSTEM} "),
        image="<image> ",
    ),
    "molmo": _template(
        _either("not loop.first", "{{ ' ' }}") + "{{ message.role | capitalize }}: " + _WORDS,
        " Assistant:",
        opening=_ALTERNATING,
        image="{# the processor puts images first #}",
    ),
    "default": _template(_PLAIN_ROLE + _WORDS + _NEWLINE, "ASSISTANT: "),
    "default_gen": _template(
        _PLAIN_ROLE + _either(_IS_REPLY, "{% generation %}" + _WORDS + "{% endgeneration %}", _WORDS) + _NEWLINE,
        "ASSISTANT: ",
    ),
    "gpt2": _template(_WORDS + _EOS, ""),
}


def build_chat_template(template_name: str) -> str:
    """The Jinja text of a bundled template. The name ignores case."""
    name = template_name.strip().lower()
    template = TEMPLATES.get(name)
    if template is None:
        advice = did_you_mean(name, TEMPLATES)
        known = f"Choose from: {', '.join(sorted(TEMPLATES))}."
        raise MissingFileError(
            f"No chat template is named {template_name!r}. {advice if advice == known else f'{advice} {known}'}"
        )
    return template
