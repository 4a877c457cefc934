"""The built-in scores. All but `pattern` look at what follows a reply's reasoning."""

import json
import re
from collections.abc import Callable
from fractions import Fraction

from bridge.errors import DataError
from bridge.scores.scorer import Group, Score
from bridge.scores.tool_calls import makes_the_calls

_END_OF_REASONING = re.compile(r"</think>|\[/THINK\]|<\|channel\|>final<\|message\|>")
# The limits on digits keep a model that writes nothing else from costing minutes.
_DIGITS = r"(?:\d{1,3}(?:,\d{3}){1,30}(?!\d)|\d{1,100})"
_NUMBER = re.compile(
    rf"(?:(?<![\w)])-[$€£]?)?(?:{_DIGITS}(?:\.\d{{1,100}})?|(?<![\w.])\.\d{{1,100}})(?:/0*[1-9]\d{{0,100}})?"
)
_WITH_EXPONENT = re.compile(r"-?\d{1,100}(\.\d{1,100})?[eE][-+]?\d{1,3}")
_ONLY_FIGURES = re.compile(r"[-+\d\s.,'’]+")  # noqa: RUF001
_LATEX_FRACTION = re.compile(r"(-?)\\[dt]?frac\{(-?)(\d+)\}\{(\d+)\}")
_LATEX_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})")
# Markdown's headings also begin with ####.
_MARKED_ANSWER = re.compile(r"####(?=\s*-?[$€£]?[.\d])|\\boxed\{|<answer>")
_SYMBOLIC = re.compile(r"\\(?:sqrt|pi|[dt]?frac|log|ln|sin|cos|tan|infty)(?![a-z])|\^(?!\{?\\circ)|[√π]")


def _said(group: Group, text: str) -> str:
    """The answer in a text: what follows the reasoning and the template's header."""
    said = _END_OF_REASONING.split(text)[-1]
    return (said.rpartition(group.header)[2] if group.header else said).strip()


def _expected(group: Group, name: str) -> str:
    if group.expected is None or not (group.expected.strip() or name == "wer"):  # silence has no words
        raise DataError(
            f"{group.origin} has no reply or answer column for `{name}` to compare with. Set data.columns.response."
        )
    return _said(group, group.expected)


def _plain_fraction(latex: re.Match[str]) -> str:
    outer_sign, inner_sign, numerator, denominator = latex.groups()
    return f"{'-' if outer_sign != inner_sign else ''}{numerator}/{denominator}"


def final_number(text: str) -> Fraction | None:
    """A text's final answer as a number, or None if it has none or the answer is a formula.

    That is the first number after the last `####`, `\\boxed{` or `<answer>`, or else the last number of all.
    """
    plain = text.replace("\N{MINUS SIGN}", "-")
    plain = _LATEX_THOUSANDS.sub(",", plain)
    plain = _LATEX_FRACTION.sub(_plain_fraction, plain)
    *before_mark, rest = _MARKED_ANSWER.split(plain)
    numbers = list(_NUMBER.finditer(rest))
    if not numbers:
        return None
    chosen = numbers[0] if before_mark else numbers[-1]
    cut = chosen.start() + 1
    word_start = rest[:cut].split()[-1]
    word_end = rest[cut:].partition(" ")[0].partition("\n")[0]
    if _SYMBOLIC.search(word_start + word_end):
        return None
    numerator, _, denominator = re.sub("[,$€£]", "", chosen[0]).partition("/")
    return Fraction(numerator) / Fraction(denominator or 1)


def exact(group: Group, text: str) -> Score:
    """1 if the reply is the expected text."""
    return Score(float(_said(group, text) == _expected(group, "exact")))


def _expected_number(group: Group) -> Fraction:
    expected = _expected(group, "number")
    where = f"{group.origin}: its answer {expected[:60]!r}"
    if _WITH_EXPONENT.fullmatch(expected):  # as spreadsheets and Python write some numbers
        return Fraction(expected)
    if _ONLY_FIGURES.fullmatch(expected) and len(_NUMBER.findall(expected)) > 1:
        raise DataError(f"{where} could mean several numbers. Write it as in -1234.5.")
    wanted = final_number(expected)
    if wanted is None:
        raise DataError(f"{where} holds no plain number for `number` to compare with.")
    return wanted


def number(group: Group, text: str) -> Score:
    """1 if the reply's final number is the expected one."""
    return Score(float(final_number(_said(group, text)) == _expected_number(group)))


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is Python's, and no JSON")


def valid_json(group: Group, text: str) -> Score:
    """1 if the reply is a JSON object or array. A bare number is JSON too, but a reward would teach just that."""
    try:
        value = json.loads(_said(group, text), parse_constant=_refuse_constant)
    except (ValueError, RecursionError):
        return Score(0.0)
    return Score(float(isinstance(value, dict | list)))


def tool_call(group: Group, text: str) -> Score:
    """1 if the reply makes the expected tool calls."""
    is_right = makes_the_calls(_said(group, text), _expected(group, "tool_call"), group.expected_calls)
    return Score(float(is_right))


def word_errors(group: Group, text: str) -> Score:
    """The word error rate, as errors and expected words. Case and punctuation do not count."""
    import jiwer

    normalise = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
    expected = " ".join(normalise(_expected(group, "wer")).split())
    written = " ".join(normalise(_said(group, text)).split())
    edits = jiwer.process_words(expected, written)
    return Score(edits.substitutions + edits.deletions + edits.insertions, len(expected.split()))


def matches(pattern: re.Pattern[str], group: Group, text: str) -> Score:
    """1 if the pattern occurs anywhere in the reply, its reasoning included."""
    return Score(float(pattern.search(text) is not None))


BUILT_IN: dict[str, Callable[[Group, str], Score]] = {
    "exact": exact,
    "number": number,
    "json": valid_json,
    "tool_call": tool_call,
    "wer": word_errors,
}
COMPARE_WITH_THE_ROW = {"exact", "number", "tool_call", "wer"}
