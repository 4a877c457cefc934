"""Reads YAML 1.2 into plain values. Unquoted scalars keep their spelling, so a key's own type can read them."""

import re
from typing import Any, Self

import yaml
from ruamel.yaml import YAML
from ruamel.yaml.constructor import ConstructorError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.reader import ReaderError

MAX_DEPTH = 64
MAX_GROWTH = 1 << 20
"""How many characters aliases may add to a document."""
NULL_WORDS = ("null", "None", "~")

_TAG = "tag:yaml.org,2002:"
# Where no type says otherwise, these stay switches: a template would take the text "no" for true.
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}
_VALUE_COST = 4


class YamlError(ValueError):
    """Text that is not valid YAML. `place` is the line, ready to follow a file's name in a message."""

    def __init__(self, problem: str, mark: Any = None) -> None:
        super().__init__(problem)
        self.place = f", line {mark.line + 1}" if mark else ""


class Word(str):
    """An unquoted scalar: its spelling, and the `value` that it has where no type reads it."""

    value: Any

    @classmethod
    def of(cls, spelling: str, value: Any) -> Self:
        word = cls(spelling)
        word.value = value
        return word


class _Constructor(SafeConstructor):
    def construct_word(self, node: ScalarNode) -> Any:
        spelling = self.construct_scalar(node)
        kind = str(node.tag).removeprefix(_TAG)
        if kind not in ("str", "timestamp"):
            return Word.of(spelling, getattr(self, f"construct_yaml_{kind}")(node))
        if node.style:
            return spelling
        return Word.of(spelling, _SWITCHES.get(spelling.lower(), spelling))


for _kind in ("bool", "int", "float", "str", "timestamp"):
    _Constructor.add_constructor(_TAG + _kind, _Constructor.construct_word)


def _keys_and_values(mapping: MappingNode) -> list[Node]:
    """Refuses a key given twice, which the library overlooks beside a merge key."""
    seen = set()
    for key, _ in mapping.value:
        if isinstance(key, ScalarNode):
            if key.value in seen:
                raise ConstructorError(problem=f"the key {key.value} appears twice", problem_mark=key.start_mark)
            seen.add(key.value)
    return [part for pair in mapping.value for part in pair]


def _check_expansion(root: Node, budget: int) -> None:
    """Walks the document as if every alias were written out, until the budget is spent."""
    waiting = [(root, 0)]
    while waiting:
        node, depth = waiting.pop()
        if depth > MAX_DEPTH:
            problem = f"an alias refers to itself, or values are nested deeper than {MAX_DEPTH} levels"
            raise ConstructorError(problem=problem, problem_mark=node.start_mark)
        if isinstance(node, ScalarNode):
            budget -= len(node.value)
        else:
            members = _keys_and_values(node) if isinstance(node, MappingNode) else node.value
            waiting += [(member, depth + 1) for member in members]
            budget -= _VALUE_COST * len(members)
        if budget < 0:
            raise ConstructorError(problem="its aliases add more than the limit of 1 MiB")


def _advice(text: str | bytes, error: MarkedYAMLError) -> str:
    """Advice on tabs and no-break spaces, the two causes of an error that an editor does not show."""
    if repr("\t") in str(error.problem):
        return ". Indent with spaces, not tabs"
    encoded = text if isinstance(text, bytes) else text.encode(errors="replace")
    has_no_break_space = ":\xa0".encode() in encoded
    return ". A no-break space follows a colon: replace it with a plain one" if has_no_break_space else ""


def parse_words(text: str | bytes) -> Any:
    """Parses YAML into mappings, lists, None, strings for quoted text, and `Word`s for all other scalars."""
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _Constructor
    try:
        root = reader.compose(text)
        if root is None:
            return None
        _check_expansion(root, _VALUE_COST * len(text) + MAX_GROWTH)
        return reader.constructor.construct_document(root)
    except MarkedYAMLError as error:
        problem = " ".join(str(error.problem).split())
        raise YamlError(problem + _advice(text, error), error.problem_mark) from None
    except ReaderError:
        raise YamlError("this is not UTF-8 or UTF-16 text. Save it as UTF-8") from None
    except RecursionError:
        raise YamlError(f"values are nested deeper than {MAX_DEPTH} levels") from None
    except (YAMLError, ValueError, TypeError, KeyError, AssertionError) as error:  # the last three, from tags and %YAML
        raise YamlError(f"this cannot be read as YAML ({error})") from None


def without_words(value: Any) -> Any:
    """Replaces each `Word` in parsed YAML by the value that it has where no type reads it."""
    if isinstance(value, dict):
        return {_as_key(key): without_words(member) for key, member in value.items()}
    if isinstance(value, list):
        return [without_words(item) for item in value]
    return value.value if isinstance(value, Word) else value


def _as_key(key: Any) -> Any:
    return str(key) if isinstance(key, Word) and isinstance(key.value, bool) else without_words(key)


class _Dumper(yaml.SafeDumper):
    """Quotes text that YAML 1.1 or `parse_words` would read as something else."""


_Dumper.add_implicit_resolver(_TAG + "float", re.compile(r"[-+]?\.?[0-9][0-9_.o]*([eE][-+]?[0-9]+)?$"), None)
_Dumper.add_implicit_resolver(_TAG + "null", re.compile("None$"), None)


def to_yaml(values: Any) -> str:
    """Writes plain values as YAML that reads back the same, with keys in their own order."""
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
