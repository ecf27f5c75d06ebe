"""`check_data` and `check_rng` watch what an unchanged loop trains on.

No rank waits for another here, and no collective is added to the loop's own.

1. `forwards` follows the models' inputs and the draws, and `loading` the loaders' batches.
2. `recorder` joins the two into a `record`, which each rank hands over as its test ends.
3. On the rank that ends last, `data_faults` and `rng_faults` judge the records of all.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import cast

import torch.distributed as dist

from pytest_ddp._common import cautions
from pytest_ddp._common.errors import CheckFailed
from pytest_ddp._compat import notices
from pytest_ddp._protocol.encoding import decode, encode
from pytest_ddp.checks.loops import data_faults, partners, rng_faults
from pytest_ddp.checks.loops.partners import Records
from pytest_ddp.checks.loops.record import LoopRecord
from pytest_ddp.checks.loops.recorder import LoopRecorder
from pytest_ddp.checks.support import world_size
from pytest_ddp.checks.support.last_rank import Handover, RunKeys

_JUDGES = {"check_data": data_faults.find_faults, "check_rng": rng_faults.find_faults}
_NO_PAIRS = (
    "no rank trains a model together with another; wrap the model for a group of several ranks, "
    "or leave the check off"
)
_NO_TRAINING = (
    "no backward pass went through a module, outside compiled code; train a model that is not "
    "compiled, or leave the check off"
)
#: The monitors that are running, innermost last. Only that one records.
_monitors: list["_LoopMonitor"] = []


@contextmanager
def watching_loops(checks: Mapping[str, str]) -> Iterator[Callable[[], None]]:
    """Fail if the block's training shows a fault. Every rank must enter it.

    `checks` is as in `Settings.checks`. It yields a function with which any one rank can cancel.
    """
    __tracebackhide__ = True
    outer = _monitors[-1] if _monitors else None
    with ExitStack() as stack:
        if outer is not None:
            outer.hooks.close()
            stack.callback(outer.attach)
        monitor = _LoopMonitor(checks)
        stack.callback(monitor.recorder.close)
        stack.enter_context(monitor.hooks)
        monitor.attach()
        _monitors.append(monitor)
        stack.callback(_monitors.remove, monitor)
        yield monitor.cancel
    monitor.finish()


class _LoopMonitor:
    """One rank's part in one run of the two checks."""

    def __init__(self, checks: Mapping[str, str]) -> None:
        self._checks, self._is_inner = checks, bool(_monitors)
        self._keys = RunKeys(f"loops {len(_monitors)}")
        self._handover: Handover | None = None
        self._is_cancelled = False
        self.recorder, self.hooks = LoopRecorder(self._find_group), ExitStack()
        self._find_group()

    def attach(self) -> None:
        self.hooks.enter_context(self.recorder.watching())

    def cancel(self) -> None:
        self._is_cancelled = True

    def finish(self) -> None:
        """Hand the record over, and raise if this is the last rank and finds a fault."""
        __tracebackhide__ = True
        if self._is_cancelled:
            return
        self._find_group()
        record = self.recorder.finish()
        records: Records = {0: record}
        if self._handover is not None:
            if (texts := self._handover.submit(encode(record)[0].decode())) is None:
                return
            records = {
                rank: cast(LoopRecord, decode(text.encode())) for rank, text in texts.items()
            }
        self._tell_extent(records)
        for check in self._checks:
            for error in _JUDGES[check](records):
                raise CheckFailed(*error.args)

    def _find_group(self) -> None:
        """A script makes its group after the check has begun, and destroys it before the end."""
        if self._handover is None and dist.group.WORLD is not None:
            self._handover = self._keys.open(dist.group.WORLD)

    def _tell_extent(self, records: Records) -> None:
        """Tell the test whether the records hold two ranks to compare."""
        __tracebackhide__ = True
        pairs = [*partners.data_parallel(records), *partners.tensor_parallel(records)]
        has_trained = any(record.models for record in records.values())
        for check in self._checks:
            if pairs:
                notices.note("compared", setting=check)
            else:
                notices.note("idle", _NO_PAIRS if has_trained else _NO_TRAINING, setting=check)
            if has_trained and world_size.is_one() and not self._is_inner:
                text = f"{check} compared no two ranks, since there is only one"
                cautions.issue_at_size_one(text)
