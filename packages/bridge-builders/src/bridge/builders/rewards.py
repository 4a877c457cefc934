"""Oumi's reward functions, by their registered names.

A reward is called in one of two ways. TRL's gets lists, such as `completions`, and returns a list. verl's gets one
reply as `solution_str`, and returns a number.
"""

import ast
import functools
import inspect
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from bridge.builders.configs import TrainingParams
from bridge.builders.errors import NotRegisteredError, OumiConfigError
from bridge.builders.registry import EXTRA_FILES, REGISTRY, RegistryType
from bridge.errors import did_you_mean

type Reward = Callable[..., Any]

_NO_COUNT_REWARD = -3.0
_LONGEST_EQUATION = 200
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def _text(completion: str | list[dict[str, Any]]) -> str:
    return completion if isinstance(completion, str) else completion[0]["content"]


def _word_counts(completions: list[Any]) -> list[int]:
    """As Oumi counts them: space at either end adds one."""
    return [1 + len(re.findall(r"\s+", _text(completion))) for completion in completions]


def _soft_length(completions: list[Any], *, target: int, **_: Any) -> list[float]:
    """1 at the target, and falling smoothly to 0 on both sides."""
    return [count / target * math.exp(1 - count / target) for count in _word_counts(completions)]


def _sharp_length(completions: list[Any], *, target: int, **_: Any) -> list[float]:
    return [-abs(count - target) for count in _word_counts(completions)]


def _count_letters(completions: list[Any], letter_count: list[int], **_: Any) -> list[float]:
    """0 for the right count in a single box, and towards -2 the further off it is."""
    rewards = []
    for completion, wanted in zip(completions, letter_count, strict=True):
        boxed = re.findall(r"\\boxed\{([-+]?\d{1,100})\}", _text(completion))
        rewards.append(1 / (abs(int(boxed[0]) - wanted) + 0.5) - 2 if len(boxed) == 1 else _NO_COUNT_REWARD)
    return rewards


def _gsm8k(
    solution_str: str, ground_truth: str, method: str = "strict", format_score: float = 0, score: float = 1, **_: Any
) -> float:
    """Takes the last number after `####` or, with the method `flexible`, the last of all."""
    lead = {"strict": "#### ", "flexible": ""}[method]
    numbers = [number for number in re.findall(rf"{lead}(-?[\d.,]+)", solution_str) if lead or number != "."]
    if not numbers:
        return 0
    answer = numbers[-1].replace(",", "") if lead else numbers[-1]
    return score if answer == ground_truth else format_score


def _value_of(node: ast.expr) -> float:
    """A model wrote this, so it is walked and never run."""
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            return -_value_of(operand) if isinstance(sign, ast.USub) else _value_of(operand)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value_of(left), _value_of(right))
    raise ValueError("only whole numbers and + - * / are allowed")


def _countdown(
    solution_str: str, ground_truth: Mapping[str, Any], format_score: float = 0, score: float = 1, **_: Any
) -> float:
    """The last line must hold an equation in `<answer>` tags that reaches the target with each number once."""
    equations = re.findall("<answer>(.*?)</answer>", solution_str.rpartition("\n")[2])
    if not equations:
        return 0
    equation = equations[-1].strip()
    if len(equation) > _LONGEST_EQUATION or not re.fullmatch(r"[\d\s()+*/-]+", equation):
        return format_score
    if sorted(map(int, re.findall(r"\d+", equation))) != sorted(ground_truth["numbers"]):
        return format_score
    try:
        value = _value_of(ast.parse(equation, mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError):
        return format_score
    return score if abs(value - ground_truth["target"]) < 1e-5 else format_score


def _length_reward(score: Reward, words: int) -> Reward:
    # Not a `partial`, whose argument a column called `target` would replace.
    return lambda completions, **_: score(completions, target=words)


BUILT_IN: dict[str, Reward] = {
    **{f"soft_{words}tokens_completions": _length_reward(_soft_length, words) for words in (5, 10, 20)},
    **{f"sharp_{words}tokens_completions": _length_reward(_sharp_length, words) for words in (5, 10, 20)},
    "count_letters": _count_letters,
    "gsm8k": _gsm8k,
    "countdown": _countdown,
}


def in_trl_convention(reward: Reward) -> Reward:
    """Any reward, as a function of lists."""
    if "solution_str" not in inspect.signature(reward).parameters:
        return reward

    def for_each_reply(completions: list[Any], **columns: list[Any]) -> list[Any]:
        rewards = []
        for place, completion in enumerate(completions):
            row = {name: columns[name][place] for name in ("data_source", "extra_info") if name in columns}
            has_own_truth = "reward_model" in columns
            truth = columns["reward_model"][place]["ground_truth"] if has_own_truth else columns["expected"][place]
            arguments = {"data_source": None, "extra_info": {}, **row}
            found = reward(solution_str=_text(completion), ground_truth=truth, **arguments)
            rewards.append(found["score"] if isinstance(found, Mapping) else found)
        return rewards

    for_each_reply.__name__ = getattr(reward, "__name__", type(reward).__name__)
    return for_each_reply


def find_reward(name: str, options: Mapping[str, Any] | None = None) -> Reward:
    """A registered function comes before a built-in one. `options` win over a row's columns of the same name."""
    function = REGISTRY.get(name, RegistryType.REWARD_FUNCTION) or BUILT_IN.get(name.lower())
    if function is None:
        known = [*REGISTRY.get_all(RegistryType.REWARD_FUNCTION), *BUILT_IN]
        raise NotRegisteredError(
            f"No REWARD_FUNCTION is registered as {name}. {did_you_mean(name, known)} "
            f"Register your own before use, or in a file that {EXTRA_FILES} lists."
        )

    @functools.wraps(function)
    def reward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{**kwargs, **(options or {})})

    reward.__name__ = name
    return reward


def build_reward_functions(config: TrainingParams) -> list[Reward]:
    """The functions that `config.reward_functions` names, each with its `reward_function_kwargs`."""
    names = [name for name in config.reward_functions or () if name]
    for name, options in config.reward_function_kwargs.items():
        if name not in names:
            raise OumiConfigError(f"training.reward_function_kwargs has {name}, which reward_functions does not list.")
        if not isinstance(options, Mapping):
            raise OumiConfigError(f"training.reward_function_kwargs.{name} should be a mapping of arguments.")
    return [find_reward(name, config.reward_function_kwargs.get(name)) for name in names]
