"""What a dataset's descriptions say about the samples of one shard."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

_ACCESS = re.compile(r"(?P<member>[^\[\]]+)(?P<keys>(\[[^\[\]]+\])*)")


class Access(NamedTuple):
    """`json[labels][0]` is the member `json`, and within it the keys `labels` and `0`."""

    member: str
    keys: tuple[str, ...]


class MappedField(NamedTuple):
    column: str
    choices: tuple[Access, ...]
    """The first that a sample has is taken."""
    spelling: str

    @classmethod
    def parse(cls, column: str, spelling: str) -> "MappedField":
        choices = []
        for choice in spelling.split(","):
            found = _ACCESS.fullmatch(choice.strip())
            if found is None:
                raise ValueError(f"{spelling!r} names no member, as `jpg`, `jpg,png` or `json[caption]` do")
            keys = re.findall(r"\[(.*?)\]", found["keys"])
            choices.append(Access(found["member"].lower(), tuple(keys)))
        return cls(column, tuple(choices), spelling)


@dataclass(frozen=True)
class ShardRules:
    field_map: tuple[MappedField, ...] = ()
    excluded: frozenset[str] = frozenset()
    """The keys of samples that are passed over."""

    @property
    def identity(self) -> list[Any]:
        """Empty without rules."""
        if self == NO_RULES:
            return []
        return [[[field.column, field.spelling] for field in self.field_map], sorted(self.excluded)]


NO_RULES = ShardRules()
