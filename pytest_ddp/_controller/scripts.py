"""Running a training script the way torchrun does."""

import signal
import sys
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass

import pytest

from pytest_ddp._common import stacks
from pytest_ddp._common.environment import loopback_variables, rank_environ
from pytest_ddp._common.errors import RankError, RankFailure
from pytest_ddp._common.text import label_lines
from pytest_ddp._common.unpatched import os
from pytest_ddp._process.assignments import RankAssignment
from pytest_ddp._process.client import Child, ForkServerClient
from pytest_ddp._process.rendezvous import hosted_store
from pytest_ddp._protocol.streams import Stream

#: How long the others may go on after one process has failed, and then take to terminate.
_GRACE = 2.0
_ECHO_LIMIT = 1 << 20


@dataclass(frozen=True)
class ScriptResult:
    """How one process of `ddp_group.run_script` ended."""

    rank: int
    #: Negative for a signal: -15 if it was terminated because another process failed.
    returncode: int
    stdout: str
    stderr: str


def run_script(
    server: ForkServerClient, assignments: list[RankAssignment], argv: list[str], seconds: float
) -> list[ScriptResult]:
    """Run the script once for each rank, echo its output, and return how each process ended."""
    __tracebackhide__ = True
    with ExitStack() as stack:
        rendezvous = loopback_variables(stack.enter_context(hosted_store()), store_is_hosted=True)
        streams = [[stack.enter_context(closing(Stream())) for _ in range(2)] for _ in assignments]
        children: list[Child] = []
        stack.callback(_end, server, children, signal.SIGKILL)
        for rank, (out, err) in enumerate(streams):
            environ = rank_environ(os.environ, assignments[rank].variables | rendezvous, rank)
            command = [sys.executable, "-u", "-X", "faulthandler", *argv]
            children.append(server.start(command, environ, os.getcwd(), [out.fd, err.fd]))
        late = _supervise(server, children, seconds)
        results = [
            ScriptResult(rank, _code(child), out.text(), err.text())
            for rank, (child, (out, err)) in enumerate(zip(children, streams, strict=True))
        ]
    for result in results:
        sys.stdout.write(label_lines(result.rank, result.stdout[-_ECHO_LIMIT:]))
        sys.stderr.write(label_lines(result.rank, result.stderr[-_ECHO_LIMIT:]))
    if late:
        raise _timeout_error([results[rank] for rank in late], seconds)
    return results


def _supervise(server: ForkServerClient, children: list[Child], seconds: float) -> list[int]:
    """Wait for the processes, and return the ranks that ran out of time."""

    def settled() -> bool:
        return any(c.code for c in children) or all(c.code is not None for c in children)

    # pytest-timeout may end the wait first; the stacks are wanted all the same.
    with suppress(pytest.fail.Exception):
        if server.wait_until(settled, seconds):
            if not server.wait_for_exit(children, _GRACE):
                _end(server, children, signal.SIGTERM)
            return []
    late = [rank for rank, child in enumerate(children) if child.code is None]
    _end(server, children, signal.SIGABRT)  # faulthandler answers with the stack.
    return late or [0]


def _end(server: ForkServerClient, children: list[Child], number: int) -> None:
    """Send the processes a signal, and kill any that is still there after the grace."""
    for child in children:
        server.signal(child, number)
        server.signal(child, signal.SIGKILL, after=_GRACE)
    server.wait_for_exit(children, 2 * _GRACE)


def _code(child: Child) -> int:
    return -signal.SIGKILL if child.code is None else child.code


def _timeout_error(late: list[ScriptResult], seconds: float) -> RankError:
    summary = f"timed out after {seconds:g} s"
    failures = {
        result.rank: RankFailure(summary, stacks.format_stacks(stacks.parse_dump(result.stderr)))
        for result in late
    }
    message = "\n".join(f"rank {rank}: {f}\n{f.traceback}" for rank, f in failures.items())
    return RankError(message, late[0].rank, failures)
