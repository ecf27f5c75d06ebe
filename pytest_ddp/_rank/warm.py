"""A fork server that has made some of a script's imports, and knows which variables they read."""

import json
import os
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from pytest_ddp import _virtual
from pytest_ddp._common import linux
from pytest_ddp._compat import exiting
from pytest_ddp._process import fork_server
from pytest_ddp._process.fork_server import ForkServer
from pytest_ddp._protocol.channel import Channel, take_descriptors
from pytest_ddp._protocol.processes import RANDOM_STATE, VARIABLES_READ_FILE, ImportMore
from pytest_ddp._rank import script

#: What the first server of a chain imports after torch, since each fork would import it otherwise.
_FIRST = ["import pytest_ddp._probe.probe"]


def main(cuda: str, fd: str, controller_pid: str, scratch: str) -> NoReturn:
    """Import torch, and then serve forks that each run a script or import more."""
    request = ImportMore(_FIRST, scratch, bool(cuda))
    _serve(Channel.from_fd(int(fd)), int(controller_pid), request, is_first=True)


def _serve(channel: Channel, parent_pid: int, request: ImportMore, *, is_first: bool) -> NoReturn:
    #: By the name of each variable, the last statement that has read it.
    read: dict[str, int] = {}

    def load(names: set[str]) -> None:
        earlier = set(names)
        _virtual.start()
        names &= earlier  # Each fork does that again, with its own variables.
        if is_first:
            # Unregistering torch's operators would take a third of a short script's time.
            linux.skip_earlier_destructors()
        for position, statement in enumerate(request.statements):
            names |= _import(statement)
            read.update(dict.fromkeys(names, position))
            names.clear()

    def prepare() -> str:
        threads = threading.enumerate()
        with _recording_reads() as names:
            problem = fork_server.warm_up(partial(load, names))
        Path(request.scratch, VARIABLES_READ_FILE).write_text(json.dumps(read))
        problem = problem or fork_server.lost_threads(threads)
        return problem or fork_server.probe_fork(cuda=request.cuda)

    ForkServer(channel, parent_pid, _be_new_process).serve(request.scratch, prepare)


def _import(statement: str) -> set[str]:
    """Run it, and return `RANDOM_STATE` if it draws. A rank undoes only a package's own draws."""
    from pytest_ddp._common.random_state import RandomState

    before, is_learned = RandomState.now(), statement.startswith("__import__")
    exec(statement, {})
    drawn = RandomState.now().changed_since(before)
    if is_learned and (drawn.numpy or drawn.cpu or (drawn.python and "." in statement)):
        raise RuntimeError(f"{statement} draws random numbers")
    return {RANDOM_STATE} if drawn.python else set()


def _be_new_process() -> NoReturn:
    """Give a fork the random numbers of a new interpreter, and run the script."""
    import torch

    exiting.forget_inherited_finalizers()
    descriptors, channel = take_descriptors()
    if isinstance(request := channel.receive(), ImportMore):
        _serve(channel, os.getppid(), request, is_first=False)
    torch.default_generator.manual_seed(random.SystemRandom().getrandbits(63))
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    script.run(request, channel, descriptors)


@contextmanager
def _recording_reads() -> Iterator[set[str]]:
    """Collect the names that are asked for one by one, and not those of a copy of them all."""
    plain: Any = type(os.environ)
    names: set[str] = set()
    #: What a copy would look up next. It does so as it goes, or once it has listed all names.
    listed: list[str] = []

    class RecordingEnviron(plain):  # type: ignore[misc]
        """The same mapping, but it notes each name that is looked up."""

        def __getitem__(self, key: str) -> str:
            if listed[:1] == [key]:
                del listed[0]
            else:
                names.add(key)
            return super().__getitem__(key)  # type: ignore[no-any-return]

        def __iter__(self) -> Iterator[str]:
            keys, is_copied = list(super().__iter__()), False
            for key in keys:
                listed[:] = [key]
                yield key
                is_copied = not listed
            listed[:] = () if is_copied else keys

        def copy(self) -> dict[str, str]:
            return dict(self.items())

    os.environ.__class__ = RecordingEnviron
    try:
        yield names
    finally:
        os.environ.__class__ = plain
