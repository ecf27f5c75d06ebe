"""Checking the arguments of public functions, with errors that give the value and a remedy."""

from collections.abc import Collection


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def require_flags(owner: object, *names: str) -> None:
    for name in names:
        require_choice(name, getattr(owner, name), (False, True))
