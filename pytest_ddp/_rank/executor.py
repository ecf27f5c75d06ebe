"""Running the functions that a test sends through `ddp_group`."""

import os as real_os
import sys
import traceback
import warnings
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

import pytest
import torch

from pytest_ddp._common import cautions
from pytest_ddp._common.environment import WANDB_ROOT, rank_environ, replace_environ
from pytest_ddp._common.errors import is_peer_loss, summarize, users_line
from pytest_ddp._common.stacks import is_harness
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import notices
from pytest_ddp._compat.coverage import RankCoverage
from pytest_ddp._process.fork_server import OWNER_VARIABLE
from pytest_ddp._protocol import pickling
from pytest_ddp._protocol.replies import RankOutcome
from pytest_ddp._protocol.requests import RunFunction
from pytest_ddp._rank import gpu, outcomes
from pytest_ddp._rank.body import run_body
from pytest_ddp._rank.link import Link
from pytest_ddp._rank.membership import Membership
from pytest_ddp._rank.state import Generators, Snapshot
from pytest_ddp._rules.hints import hint_for
from pytest_ddp._sandbox import inside
from pytest_ddp._wandb import client


class Executor:
    """Calls functions for `ddp_group`. State lasts from call to call, until the test ends."""

    def __init__(
        self,
        link: Link,
        membership: Membership,
        variables: dict[str, str],
        coverage: RankCoverage | None,
    ) -> None:
        self._link = link
        self._membership = membership
        self._own = {**variables, OWNER_VARIABLE: os.environ[OWNER_VARIABLE]}
        self._coverage = coverage
        self._baseline: Snapshot | None = None
        self._environ: dict[str, str] = {}
        self._cwd = ""
        self._wandb = ExitStack()

    @property
    def in_test(self) -> bool:
        return self._baseline is not None

    def execute(self, request: RunFunction) -> None:
        """Call the function, and answer with its result or its error."""
        self._follow_driver(request)
        if self._coverage is not None:
            self._coverage.enter(request.test, "call")
        # The driving test decides what a warning means, by its own filters.
        with warnings.catch_warnings(record=True) as caught, cautions.strictness(False):
            warnings.simplefilter("default")
            self._membership.hide_barrier_warning()
            try:
                payload = self._link.run(lambda: self._call(request))
                outcome = RankOutcome(self._link.rank, "passed", payload=payload)
            except BaseException as error:
                self._link.debugger.keep(error)
                outcome = self._describe(error)
        found = [outcomes.describe_warning(warning) for warning in caught]
        self._link.answer(replace(self._link.interrupted() or outcome, warnings=found))

    def end_test(self) -> None:
        """Undo what the test's functions have changed, and answer the teardown."""
        assert self._baseline is not None
        self._wandb.close()
        self._baseline.restore()
        self._baseline, self._environ, self._cwd = None, {}, ""
        health = self._membership.health(scope_ended=True)
        self._link.answer(RankOutcome(self._link.rank, "passed", health=health))

    def _call(self, request: RunFunction) -> bytes:
        device = self._membership.context.device
        forwarding = cautions.forwarded_to(partial(notices.note, "unchecked"))
        with self._link.injecting(request.faults), forwarding, cautions.accepting(request.accept):
            call = partial(_call, request.payload, device)
            return run_body(call, self._link.probe, device, request.checks)

    def _follow_driver(self, request: RunFunction) -> None:
        """Take over what the driving test has changed since the last call."""
        environ = inside.adapt_environ(rank_environ(request.environ, self._own, self._link.rank))
        url = environ.get(WANDB_ROOT)
        if other_server := url != self._environ.get(WANDB_ROOT):
            self._wandb.close()
        if self._baseline is None:
            self._baseline = Snapshot.take()
            Generators(self._link.rank).seed(request.test, request.seed)
            replace_environ(environ)
        else:
            for name in self._environ.keys() - environ.keys():
                os.environ.pop(name, None)
            os.environ.update(environ.items() - self._environ.items())
        if url and other_server:
            self._wandb.enter_context(client.session(url))
        if request.cwd != self._cwd:
            real_os.chdir(request.cwd)  # In a sandbox, this one leads into the view.
        self._environ, self._cwd = environ, request.cwd
        sys.path[:0] = [entry for entry in request.sys_path if entry not in sys.path]

    def _describe(self, error: BaseException) -> RankOutcome:
        """Turn what the function raised into an outcome."""
        rank = self._link.rank
        if isinstance(error, pytest.xfail.Exception):
            return RankOutcome(rank, "xfailed", error.msg or "")
        if isinstance(error, pytest.skip.Exception):
            return RankOutcome(rank, "skipped", error.msg or "")
        described = traceback.TracebackException.from_exception(error)
        described.stack[:] = [f for f in described.stack if not is_harness(f.filename)]
        path, line = users_line(error) or ("", 0)
        payload = b""
        with suppress(Exception):
            payload = pickling.dumps(error)
        return RankOutcome(
            rank,
            "failed",
            summarize(error),
            path,
            line,
            details="".join(described.format()),
            exception_name=type(error).__name__,
            hint=hint_for(error),
            at=self._link.ended_at,
            peer_lost=is_peer_loss(error),
            payload=payload,
        )


def _call(payload: bytes, device: torch.device) -> bytes:
    """Call a pickled function, and return its pickled result."""
    function, args, kwargs = pickling.loads_in_rank(payload)
    result = function(*args, **kwargs)
    gpu.finish_work(device)  # Another stream may still be writing the result.
    try:
        pickled: bytes = pickling.dumps(result)
    except Exception as error:
        raise TypeError(
            f"the result, a {type(result).__name__}, cannot be sent to the test ({error}); "
            "return plain data or tensors"
        ) from None
    return pickled
