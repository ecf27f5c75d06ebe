"""A fork server that has made a script's first imports, with one rank's variables."""

import importlib
import json
import os
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from pytest_ddp import _virtual
from pytest_ddp._compat import exiting
from pytest_ddp._process import fork_server
from pytest_ddp._process.fork_server import ForkServer
from pytest_ddp._protocol.channel import Channel
from pytest_ddp._protocol.processes import VARIABLES_READ_FILE
from pytest_ddp._rank import script


def main(imports: str, cuda: str, fd: str, controller_pid: str, scratch: str) -> NoReturn:
    """Run the import statements, and then serve forks that each run a script."""

    def load() -> None:
        _virtual.start()
        exec(imports, {})
        importlib.import_module("pytest_ddp._probe.probe")  # Or else each fork would.

    def prepare() -> str:
        threads = threading.enumerate()
        with _recording_reads() as names:
            problem = fork_server.warm_up(load)
        Path(scratch, VARIABLES_READ_FILE).write_text(json.dumps(sorted(names)))
        return (
            problem or fork_server.lost_threads(threads) or fork_server.probe_fork(cuda=bool(cuda))
        )

    ForkServer(Channel.from_fd(int(fd)), int(controller_pid), _be_new_process).serve(
        scratch, prepare
    )


def _be_new_process() -> NoReturn:
    """Give a fork the random numbers of a new interpreter, and run the script."""
    import torch

    exiting.forget_inherited_finalizers()
    torch.default_generator.manual_seed(random.SystemRandom().getrandbits(63))
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    script.main()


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
