"""Checking the arguments of public functions, with errors that give the value and a remedy.

In each function, `name` is how the error message refers to the argument. The plugin loads this
module in every pytest run, so torch is imported only by the functions that need it.
"""

from collections.abc import Collection


def require_count(name: str, value: object, least: int = 1) -> None:
    """Raise ValueError unless `value` is an int, not a bool, of at least `least`."""
    __tracebackhide__ = True
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")


def require_tolerance(name: str, value: object) -> None:
    """Raise ValueError unless `value` is None or a number that is not negative."""
    __tracebackhide__ = True
    if value is not None and not (isinstance(value, int | float) and value >= 0):
        raise ValueError(f"{name} must be a number, 0 or more, got {value!r}")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise ValueError unless `value` is one of `choices`. Types count, so 1 is not True."""
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def require_flags(owner: object, *names: str) -> None:
    """Raise ValueError unless each of the named attributes of `owner` is a bool."""
    for name in names:
        require_choice(name, getattr(owner, name), (False, True))


def require_function(name: str, value: object) -> None:
    """Raise TypeError unless `value` is callable.

    A module is refused too, because it is usually a model passed in place of the function that
    builds it.
    """
    __tracebackhide__ = True
    from torch import nn

    if not callable(value) or isinstance(value, nn.Module):
        raise TypeError(
            f"{name} must be a function, got a {type(value).__name__}; "
            "the check calls it once for each run"
        )


def require_process_group(caller: str) -> None:
    """Raise RuntimeError, naming the function `caller`, unless torch.distributed is initialised."""
    __tracebackhide__ = True
    import torch.distributed as dist

    if not dist.is_initialized():
        raise RuntimeError(
            f"{caller} needs a process group; call it on every rank, in a test that takes "
            "the `ddp` fixture or in a function given to `ddp_group.run`"
        )
