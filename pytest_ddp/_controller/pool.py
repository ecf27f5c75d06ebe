"""Keeping groups between tests."""

from collections.abc import Sequence
from typing import Any

from pytest_ddp._config.settings import DEFAULT_TIMEOUT, Options
from pytest_ddp._controller.group import Group, GroupKind, StepResult
from pytest_ddp._controller.starter import Starter
from pytest_ddp._gpu.leases import GpuLocks, Lease, LeaseError
from pytest_ddp._protocol.messages import Teardown

_MAX_IDLE_GROUPS = 4
# After Ctrl-C every process should be gone within three seconds.
_HURRIED_TIMEOUT = 0.5


class StartFailed(Exception):
    def __init__(self, group: Group, result: StepResult) -> None:
        self.group = group
        self.result = result


class Pool:
    def __init__(self, starter: Starter, options: Options) -> None:
        self._starter = starter
        self._options = options
        self._office = GpuLocks(options.lease_dir)
        #: The most recently used is last.
        self._idle: list[Group] = []
        self._lent: list[Group] = []
        #: Ranks take as long to exit as to start, so the next group starts meanwhile.
        self._exiting: list[Group] = []

    def acquire(self, kind: GroupKind, *, single_use: bool, timeout: float) -> Group:
        """A sound group. Give it back with `release`, also the one in a `StartFailed`."""
        group = None if single_use else self._take_idle(kind)
        if group is not None:
            self._lent.append(group)
            self.await_exits()
            return group
        group = Group(kind, single_use=single_use)
        group.lease = None if kind.spread else self.lease(kind.gpus)  # A scheduler's are ours.
        self._lent.append(group)
        result = self._starter.start(group, timeout)
        self.await_exits()
        if result.verdict.status != "passed":
            raise StartFailed(group, result)
        return group

    def release(self, group: Group) -> None:
        self._lent.remove(group)
        if group.spoiled or group.single_use or group.busy:
            group.dismiss()
            self._exiting.append(group)
            if group.lease is not None:
                self.await_exits()  # Others may be waiting for the GPUs.
        else:
            self._idle.append(group)

    def lease(self, count: int) -> Lease | None:
        """Nobody waits while it holds GPUs, or two could wait for each other."""
        if not count:
            return None
        gpus, wait = self._starter.sources.inventory.gpus, self._options.gpu_wait
        if lease := self._office.take(gpus, count, 0):
            return lease
        for group in [group for group in self._idle if group.lease]:
            self._idle.remove(group)
            _wind_up(group, hurried=False)
        if lease := self._office.take(gpus, count, wait):
            return lease
        raise LeaseError(
            f"{count} of {len(gpus)} GPUs did not come free in {wait:g} s, since other pytest "
            f"runs hold them (see {self._options.lease_dir}); raise --ddp-gpu-wait"
        )

    def await_exits(self) -> None:
        """Call it before the user's code runs, which may want what those processes hold."""
        while self._exiting:
            self._exiting.pop().close()

    def to_unwind(self, next_chain: Sequence[Any]) -> list[tuple[Group, int]]:
        """Lends out the idle groups whose fixtures end here, with how many nodes each keeps."""
        due = []
        for group in list(self._idle):
            keep = shared_depth(group.held, next_chain)
            if self._is_crowded() or (group.lease is not None and group.lease.is_due):
                group.single_use, keep = True, 0
            elif keep == len(group.held):
                continue
            self._idle.remove(group)
            self._lent.append(group)
            due.append((group, keep))
        return due

    def close(self) -> None:
        """After an interrupt, or an early stop, ranks may still be running or hold fixtures."""
        hurried = any(group.busy for group in self._lent)
        groups, self._lent, self._idle = [*self._lent, *self._idle], [], []
        try:
            self.await_exits()
            for group in groups:
                _wind_up(group, hurried)
        finally:
            self._starter.sources.close()

    def _take_idle(self, kind: GroupKind) -> Group | None:
        group = next((group for group in self._idle if group.kind == kind), None)
        if group is None:
            return None
        self._idle.remove(group)
        if group.intact:
            return group
        group.spoiled = True
        _wind_up(group, hurried=False)
        return None

    def _is_crowded(self) -> bool:
        ranks = sum(len(group.ranks) for group in self._idle)
        return len(self._idle) > _MAX_IDLE_GROUPS or ranks > self._options.max_world_size


def shared_depth(chain: Sequence[Any], other: Sequence[Any]) -> int:
    """How many nodes, from the session inwards, two chains have in common."""
    return sum(ours is theirs for ours, theirs in zip(chain, other, strict=False))


def _wind_up(group: Group, hurried: bool) -> None:
    if group.busy:
        group.cut_short()
    if group.held:
        group.tear_down(Teardown(0), _HURRIED_TIMEOUT if hurried else DEFAULT_TIMEOUT)
    if hurried:
        group.close(patience=_HURRIED_TIMEOUT)
    else:
        group.close()
