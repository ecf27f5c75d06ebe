"""Private parts of MultiProcessTestCase and MultiProcContinuousTest, torch's own test classes.

Each has a parent process, which runs `setUp` and `tearDown`, and ranks, which run the body. This
module imports neither torch nor the classes unless the user's tests have.
"""

import inspect
import multiprocessing
import sys
import unittest
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

from pytest_ddp._common.unpatched import os

MODULE = "torch.testing._internal.common_distributed"
_STARTERS = frozenset({"_spawn_processes", "_start_processes"})


def is_torch_class(cls: object) -> bool:
    return _derives_from(cls, "MultiProcessTestCase") or _is_continuous(cls)


def starts_processes(cls: Any) -> bool:
    """Say whether the class still starts its own ranks, as opposed to one that is half moved."""
    return _is_continuous(cls) or (is_torch_class(cls) and bool(_STARTERS & _names_used(cls)))


def makes_its_own_group(cls: Any) -> bool:
    return "init_process_group" in _names_used(cls)


def declared_world_size(cls: Any) -> int | None:
    """Return the size that a subclass gives, if it can be known before `setUp` has run."""
    owner = next(base for base in cls.__mro__ if "world_size" in vars(base))
    try:
        size = int(object.__new__(cls).world_size)
    except Exception:
        return None
    return size if owner.__module__ != MODULE and size > 0 else None


def counts_devices(cls: Any) -> bool:
    """Say whether the class leaves its size to the number of devices."""
    return _is_continuous(cls) and cls.world_size == -2


@contextmanager
def starting_no_processes(cls: Any) -> Iterator[None]:
    """Let `setUp` do all that it does in the parent, but start nothing."""
    if not _is_continuous(cls):
        with _attributes_set(cls, dict.fromkeys(_STARTERS, lambda *args: None)):
            yield
        return
    spawn = classmethod(lambda *args: None)
    changes = {"_spawn_processes": spawn, "task_queues": [], "_processes_spawned": False}
    with _attributes_set(cls, changes):
        yield


@contextmanager
def as_one_rank(cls: Any, rank: int, world_size: int, file_name: str) -> Iterator[None]:
    """In a rank of a half-moved class, give `setUp` the attributes that torch's ranks have."""
    base = sys.modules[MODULE].MultiProcessTestCase
    set_up = base.setUp

    def set_up_as_rank(case: Any) -> None:
        set_up(case)
        os.unlink(case.file_name)
        case.rank, case.file_name = rank, file_name

    # A `setUp` that never calls its base's leaves the attributes to the class.
    attributes = {"rank": rank, "file_name": file_name, "world_size": world_size}
    with (
        mock.patch.object(base, "setUp", set_up_as_rank),
        _attributes_set(cls, attributes),
        starting_no_processes(cls),
    ):
        yield


def ignores_exit_codes(case: Any, name: str) -> bool:
    """Say whether the parent has listed this test as one whose ranks may crash."""
    listed = [
        *getattr(case, "skip_return_code_checks", ()),
        *getattr(case, "special_return_code_checks", ()),
    ]
    return any(getattr(function, "__name__", "") == name for function in listed)


def expected_exit_code(case: Any, name: str) -> int | None:
    """Return the code with which rank 0 of such a test must exit; None if any will do."""
    codes = getattr(case, "special_return_code_checks", {})
    return next((code for test, code in codes.items() if test.__name__ == name), None)


def run_body(cls: Any, name: str, rank: int, world_size: int, file_name: str) -> str | None:
    """Do what one of torch's ranks does for a test. Return the reason if it is skipped."""
    with mock.patch.object(cls, "world_size", world_size):
        try:
            if _is_continuous(cls):
                cls.rank = rank
                cls._init_pg(rank, world_size, file_name)
                cls._run_test_given_id(name)
            else:
                cls._run(rank, name, file_name, _unread_pipe())
        except unittest.SkipTest as skip:
            return str(skip)
        except SystemExit as exit_:
            return _judge_exit(exit_)
    return None


def skip_reason(error: BaseException | None) -> str | None:
    """Return torch's reason, if the error is an exit with one of its codes for a skip."""
    skips = getattr(sys.modules.get(MODULE), "TEST_SKIPS", {}).values()
    code = error.code if isinstance(error, SystemExit) else None
    return next((str(skip.message) for skip in skips if skip.exit_code == code), None)


def _attributes_set(cls: type, attributes: dict[str, Any]) -> AbstractContextManager[object]:
    patch: AbstractContextManager[object] = mock.patch.multiple(cls, create=True, **attributes)
    return patch


def _judge_exit(exit_: SystemExit) -> str | None:
    """torch turns a body's exception into an exit code. Turn it back."""
    __tracebackhide__ = True
    cause = exit_.__context__
    if isinstance(cause, unittest.SkipTest):
        return str(cause)
    if exit_.code == sys.modules[MODULE].MultiProcessTestCase.TEST_ERROR_EXIT_CODE and cause:
        raise cause
    if exit_.code and skip_reason(exit_) is None:
        raise exit_
    return skip_reason(exit_)


def _unread_pipe() -> Any:
    """Return the pipe by which a rank would talk to its parent. What it sends is dropped."""
    own, parents = multiprocessing.Pipe()
    vars(own).update(send=lambda message: None, other_end=parents)
    return own


def _is_continuous(cls: object) -> bool:
    return _derives_from(cls, "MultiProcContinuousTest")


def _derives_from(cls: object, name: str) -> bool:
    base = getattr(sys.modules.get(MODULE), name, None)
    return base is not None and isinstance(cls, type) and issubclass(cls, base)


def _names_used(cls: Any) -> set[str]:
    """Return the names in the code of the class's methods, apart from those of torch's base."""
    base = sys.modules[MODULE].MultiProcessTestCase
    owners = (owner for owner in cls.__mro__ if owner not in base.__mro__)
    functions = (
        getattr(value, "__func__", value) for owner in owners for value in vars(owner).values()
    )
    unwrapped = (inspect.unwrap(function) for function in functions if inspect.isfunction(function))
    return {name for f in unwrapped if inspect.isfunction(f) for name in f.__code__.co_names}
