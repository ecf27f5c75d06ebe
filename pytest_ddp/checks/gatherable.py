"""`assert_gatherable` checks that DataParallel could merge a forward's outputs."""

from typing import Any

from pytest_ddp._common.arguments import require_count
from pytest_ddp.strategies.gather_rules import find_faults
from pytest_ddp.trace.finding import Finding, raise_unless_accepted

_MAX_FAULTS_SHOWN = 10


def assert_gatherable(output: Any, *other_replicas: Any, batch_size: int | None = None) -> None:
    """Fail if DataParallel's gather would raise on `output` or corrupt it. It needs no GPU.

    `output` is what the plain module's forward returned. Give the outputs for other parts of the
    batch as well to find structures that depend on the data. Given the `batch_size` that
    produced `output`, a list of that length counts as having an item per sample.
    """
    __tracebackhide__ = True
    if batch_size is not None:
        require_count("batch_size", batch_size)
    # An output on its own stands for two replicas that return the same.
    outputs = [output, *other_replicas] if other_replicas else [output, output]
    faults = find_faults(outputs, lambda items: len(items) == batch_size)
    if not faults:
        return
    verb = "raise on" if any(fault.error for fault in faults) else "silently corrupt"
    lines = [f"  {fault}" for fault in faults[:_MAX_FAULTS_SHOWN]]
    if len(faults) > _MAX_FAULTS_SHOWN:
        lines.append(f"  and {len(faults) - _MAX_FAULTS_SHOWN} more")
    message = f"DataParallel's gather would {verb} this output"
    raise_unless_accepted([Finding("not-gatherable", message, details="\n".join(lines))])
