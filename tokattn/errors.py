"""The errors that users are meant to read, and the checks that raise them."""

import re
from collections.abc import Collection
from numbers import Integral
from typing import Any


class UserError(ValueError):
    """Bad input. The message is one line that names the cause and the mend."""


class Unsupported(UserError):
    """Settings that are each valid, but cannot run together or on this device."""


class Unreachable(UserError):
    """A download that failed."""


class Failure(Exception):
    """A measurement that did not finish, with the status and reason for its row."""

    def __init__(self, status: str, reason: str) -> None:
        super().__init__(status, reason)
        self.status, self.reason = status, reason


def require_count(minimum: int = 1, /, **values: Any) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
            raise UserError(f"{name}={value!r} must be a whole number, at least {minimum}")


def require_seed(seed: Any) -> None:
    """JAX would keep only its low 32 bits, so that two seeds gave the same numbers."""
    if isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= int(seed) < 2**32:
        raise UserError(f"seed={seed!r} must be a whole number from 0 to {2**32 - 1}")


def require_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise UserError(f"unknown {name} {value!r}: choose from {', '.join(choices)}")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)))


def first_line(error: BaseException) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
