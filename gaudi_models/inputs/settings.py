"""Typed access to a config.json, with errors that name the file and the key."""

import math
from collections.abc import Collection
from typing import Any

from gaudi_models.errors import CheckpointError, LackingError


class Settings:
    def __init__(self, values: Any, source: str) -> None:
        if not isinstance(values, dict):
            raise CheckpointError(f"{source}: expected a JSON object")
        self.values: dict[str, Any] = values
        self.source = source

    def with_defaults(self, **defaults: Any) -> "Settings":
        """For keys that are absent. An explicit null stays null: for a window, it means "none"."""
        return Settings(defaults | self.values, self.source)

    def with_values(self, **values: Any) -> "Settings":
        return Settings(self.values | values, self.source)

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def error(self, key: str, reason: str) -> CheckpointError:
        if not self.has(key):
            return CheckpointError(f"{self.source}: {key} is missing")
        return CheckpointError(f"{self.source}: {key} = {self.values[key]!r:.200} {reason}")

    def integer(self, key: str, default: int | None = None, minimum: int = 1, limit: float = math.inf) -> int:
        value = self._get(key, default)
        if type(value) is not int or value < minimum:
            raise self.error(key, f"must be a whole number of at least {minimum}")
        if value > limit:
            raise self.error(key, f"is over the limit of {limit:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.error(key, "must be a positive number")
        return float(value)

    def share(self, key: str, default: float) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not 0 <= value <= 1:
            raise self.error(key, "must be a number from 0 to 1")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            raise self.error(key, "must be true or false")
        return value

    def lacking(self, key: str, reason: str) -> CheckpointError:
        """A key that is missing leaves the file broken."""
        error = self.error(key, reason)
        return LackingError(str(error)) if self.has(key) else error

    def choice(self, key: str, supported: Collection[str], default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str) or value not in supported:
            raise self.lacking(key, f"is not supported (supported: {', '.join(supported)})")
        return value

    def integers(self, key: str) -> list[int]:
        value = self._get(key, [])
        if not isinstance(value, list | tuple) or any(type(item) is not int for item in value):
            raise self.error(key, "must be a list of whole numbers")
        return list(value)

    def token_ids(self, key: str) -> tuple[int, ...]:
        """One, or a list."""
        return (self.values[key],) if type(self.values.get(key)) is int else tuple(self.integers(key))

    def refuse(self, key: str, harmless: Any = None) -> None:
        if self.has(key) and self.values[key] != harmless:
            raise self.lacking(key, "is not supported")

    def _get(self, key: str, default: Any) -> Any:
        return self.values[key] if self.has(key) else default
