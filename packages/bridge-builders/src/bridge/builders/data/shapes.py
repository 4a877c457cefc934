"""The data sets that Oumi knows by name. Each brings its rows to a shape that `bridge.data.records` recognises."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from bridge.data.cells import as_text, with_plain_names
from bridge.data.records import CHAT_COLUMNS
from bridge.data.rows import BadRowError, plain_name

type Cells = dict[str, Any]
type Options = Mapping[str, Any]

COMMON_OPTIONS = frozenset(
    {
        *("data", "data_column", "dataset_text_field", "limit", "max_bad_rows", "seq_length"),
        *("processor_name", "processor_kwargs", "return_tensors"),
        *("return_conversations", "return_conversations_format"),
    }
)
_VISUAL_OPTIONS = ("image_column", "question_column", "answer_column", "system_prompt_column", "system_prompt")
TEXT_OPTIONS = frozenset(
    {
        *("data_column", "dataset_text_field", "hf_dataset_path", "processor_name"),
        *("prompt_column", "response_column", "messages_column", *_VISUAL_OPTIONS),
    }
)
TEXT_FORMATS = ("oumi", "alpaca")
_ALPACA_PREAMBLE = (
    "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
)
# These ask for the forms in which the built-in rewards look for an answer.
_BOX_THE_COUNT = "Give the count in digits, once, inside a box. A count of 42 is written \\boxed{42}."
_MARK_THE_NUMBER = 'Work it out in steps, and end with a line of "#### " and the number.'
_COUNTDOWN = (
    "Reach {target} from the numbers {numbers}, using each once, with + - * / and brackets. Reason first. "
    "Then end with a line that holds only your expression in tags, as in <answer>(1 + 2) / 3</answer>."
)


@dataclass(frozen=True)
class Known:
    shape: Callable[[Cells, Options], Cells] = field(default=lambda cells, options: cells)
    options: frozenset[str] = frozenset()
    is_on_hub: bool = False
    has_images: bool = False


def _renamed(cells: Cells, old: str, new: str) -> Cells:
    name = plain_name(old)
    if name not in cells:
        raise BadRowError(f"has no column {old!r}; its columns are {', '.join(cells) or 'none'}")
    return {key: cell for key, cell in cells.items() if key not in (name, new)} | {new: cells[name]}


def _exchange(cells: Cells, question: str, preamble: str | None = None) -> Cells:
    said = {"system": preamble, "user": question, "assistant": _renamed(cells, "output", "output")["output"]}
    rest = {name: cell for name, cell in cells.items() if name not in ("instruction", "input", "output")}
    return rest | {"messages": [{"role": role, "content": text} for role, text in said.items() if text is not None]}


def _instruction(cells: Cells) -> tuple[str, str]:
    instruction = as_text(_renamed(cells, "instruction", "instruction")["instruction"], "the column 'instruction'")
    return instruction, as_text(cells.get("input", ""), "the column 'input'")


def _is_alpaca(cells: Cells) -> bool:
    return {"instruction", "output"} <= cells.keys() and cells.keys().isdisjoint(CHAT_COLUMNS)


def _text_sft(cells: Cells, options: Options) -> Cells:
    if options.get("format") == "oumi" and cells.keys().isdisjoint(CHAT_COLUMNS):
        raise BadRowError("has no messages, which the format oumi needs")
    if options.get("format") == "alpaca" or _is_alpaca(cells):
        return _exchange(cells, "\n\n".join(_instruction(cells)).strip())
    return cells


def _alpaca_set(cells: Cells, options: Options) -> Cells:
    if not _is_alpaca(cells):
        return cells
    instruction, context = _instruction(cells)
    preamble = _ALPACA_PREAMBLE.format(", paired with an input that provides further context" if context else "")
    question = f"{instruction}\n\n### Input:\n{context}" if context else instruction
    return _exchange(cells, question, preamble if options.get("include_system_prompt", True) else None)


def _prompt_and_response(cells: Cells, options: Options) -> Cells:
    columns = options.get("prompt_column", "instruction"), options.get("response_column", "output")
    prompt, response = (as_text(_renamed(cells, name, "cell")["cell"], f"the column {name!r}") for name in columns)
    return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]}


def _visual_question(cells: Cells, options: Options) -> Cells:
    return _renamed(cells, "multiple_choice_answer", "answer") if "multiple_choice_answer" in cells else cells


def _cell(cells: Cells, column: str) -> Any:
    return _renamed(cells, column, "cell")["cell"]


def _messages_column(cells: Cells, options: Options) -> Cells:
    return _renamed(cells, options.get("messages_column", "messages"), "messages")


def _visual_columns(cells: Cells, options: Options) -> Cells:
    columns = {name: options.get(f"{name}_column") or name for name in ("image", "question", "answer")}
    row = {name: _cell(cells, column) for name, column in columns.items()}
    system_column = options.get("system_prompt_column")
    system = cells.get(plain_name(system_column)) if system_column else options.get("system_prompt")
    return row | ({"system": system} if system else {})


def _stripped_prompt(cells: Cells, options: Options) -> Cells:
    return cells | {"prompt": as_text(_cell(cells, "prompt"), "the column 'prompt'").strip()}


def _letter_count(cells: Cells, options: Options) -> Cells:
    try:
        question = _cell(cells, "messages")[0]
        count = _cell(cells, "metadata")["letter_count_integer"]
    except (LookupError, TypeError):
        raise BadRowError("needs a list of messages, and metadata with a letter_count_integer") from None
    return {"prompt": [{"role": "system", "content": _BOX_THE_COUNT}, question], "letter_count": count}


def _for_verl(source: str, question: str, truth: Any) -> Cells:
    prompt = [{"role": "user", "content": question}]
    return {"prompt": prompt, "data_source": source, "reward_model": {"ground_truth": truth}}


def _gsm8k(cells: Cells, options: Options) -> Cells:
    question, answer = (as_text(_cell(cells, name), f"the column {name!r}") for name in ("question", "answer"))
    _, mark, number = answer.rpartition("#### ")
    if not mark:
        raise BadRowError("has no #### before the number in its answer")
    row = _for_verl("gsm8k", f"{question} {_MARK_THE_NUMBER}", number.strip().replace(",", ""))
    return row | {"extra_info": {"question": question, "answer": answer}}


def _countdown(cells: Cells, options: Options) -> Cells:
    try:
        truth = {"numbers": [int(number) for number in _cell(cells, "nums")], "target": int(_cell(cells, "target"))}
    except (TypeError, ValueError):
        raise BadRowError("needs whole numbers: a list of them as nums, and one as target") from None
    return _for_verl("countdown", _COUNTDOWN.format(**truth), truth)


def _for_grpo(shape: Callable[[Cells, Options], Cells]) -> Known:
    return Known(shape, is_on_hub=True)


KNOWN_FOR_GRPO = {
    "trl-lib/tldr": _for_grpo(_stripped_prompt),
    "oumi-ai/oumi-letter-count": _for_grpo(_letter_count),
    "oumi-ai/oumi-letter-count-clean": _for_grpo(_letter_count),
    "openai/gsm8k": _for_grpo(_gsm8k),
    "d1shs0ap/countdown": _for_grpo(_countdown),
}
"""Under any other trainer, these are read as any data set on the Hub."""

KNOWN = {
    **dict.fromkeys(("text_sft", "text_sft_jsonl"), Known(_text_sft, frozenset({"format"}))),
    **dict.fromkeys(
        ("yahma/alpaca-cleaned", "tatsu-lab/alpaca"),
        Known(_alpaca_set, frozenset({"include_system_prompt"}), is_on_hub=True),
    ),
    "promptresponsedataset": Known(
        _prompt_and_response, frozenset({"hf_dataset_path", "prompt_column", "response_column"})
    ),
    **dict.fromkeys(("vl_sft", "vision_language_jsonl", "vision_dpo_jsonl"), Known(has_images=True)),
    "huggingfacedataset": Known(_messages_column, frozenset({"hf_dataset_path", "messages_column"})),
    "hf_vision": Known(_visual_columns, frozenset({"hf_dataset_path", *_VISUAL_OPTIONS}), has_images=True),
    "merve/vqav2-small": Known(_visual_question, is_on_hub=True, has_images=True),
    **dict.fromkeys(("mlabonne/orpo-dpo-mix-40k", "huggingfacefw/fineweb-edu"), Known(is_on_hub=True)),
}


def shaped(row: Cells, known: Known | None, options: Options) -> Cells:
    """Rows that need nothing done keep their nulls and their spelling, for Bridge's messages about them."""
    if known is None and options.keys().isdisjoint({"dataset_text_field", "data_column"}):
        return row
    cells = plain = with_plain_names(row)
    column = options.get("dataset_text_field")
    if column:
        cells = {"text": _renamed(cells, column, "text")["text"]}
    column = options.get("data_column")
    if column:
        cells = _renamed(cells, column, "messages")
    cells = known.shape(cells, options) if known else cells
    return row if cells is plain else cells
