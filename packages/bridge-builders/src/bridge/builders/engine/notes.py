"""What a translation collects: Bridge's keys, notices, and the fields that it has no use for."""

from dataclasses import MISSING, dataclass, field, fields
from typing import Any, NoReturn

from bridge.builders.errors import OumiConfigError


def refuse(setting: str, reason: str, alternative: str) -> NoReturn:
    raise OumiConfigError(f"{setting}: {reason}. {alternative}.")


def changed_fields(params: Any) -> list[str]:
    """Those that differ from their defaults."""
    defaults = {f.name: f.default if f.default_factory is MISSING else f.default_factory() for f in fields(params)}
    return [name for name, default in defaults.items() if getattr(params, name) != default]


@dataclass
class Translation:
    keys: dict[str, Any] = field(default_factory=dict)
    last_keys: dict[str, Any] = field(default_factory=dict)
    """Applied after `keys`."""
    sharded_by: str | None = None
    """The setting that asks for sharded weights, if one does."""
    _notices: list[str] = field(default_factory=list)
    _unused: dict[str, list[str]] = field(default_factory=dict)

    def note(self, setting: str, text: str) -> None:
        self._notices.append(f"{setting}: {text}")

    def unused(self, reason: str, section: str, params: Any, names: str | None = None) -> None:
        """Reports the fields among `names`, or among all, that were set."""
        for name in changed_fields(params):
            if names is None or name in names.split():
                self.unused_key(reason, f"{section}.{name}")

    def unused_key(self, reason: str, key: str) -> None:
        if key not in self._unused.setdefault(reason, []):
            self._unused[reason].append(key)

    def keep(self, params: Any, names: str) -> None:
        """Fields that the `oumi` section has under their own names."""
        self.keys |= {f"oumi.{name}": getattr(params, name) for name in names.split()}

    @property
    def notices(self) -> list[str]:
        return self._notices + [
            f"{', '.join(keys)}: no effect, since {reason}" for reason, keys in self._unused.items()
        ]
