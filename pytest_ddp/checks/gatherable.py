"""The `assert_gatherable` check."""

from typing import Any

from pytest_ddp._common.arguments import require_count
from pytest_ddp.strategies.outputs.gather_rules import find_faults

_MOST_SHOWN = 10


def assert_gatherable(output: Any, *other_replicas: Any, batch_size: int | None = None) -> None:
    """DataParallel's gather would neither raise on `output` nor corrupt it. Needs no GPU.

    `output` is what the plain module's forward returned. Give the outputs for other parts of the
    batch as well to find structures that depend on the data. Given the `batch_size` that
    produced `output`, a list of that length counts as having an item per sample.
    """
    __tracebackhide__ = True
    if batch_size is not None:
        require_count("batch_size", batch_size)
    outputs = [output, *(other_replicas or [output])]
    faults = find_faults(outputs, lambda items: len(items) == batch_size)
    if not faults:
        return
    verb = "raise on" if any(fault.error for fault in faults) else "silently corrupt"
    lines = [f"DataParallel's gather would {verb} this output:"]
    lines += [f"  {fault}" for fault in faults[:_MOST_SHOWN]]
    if len(faults) > _MOST_SHOWN:
        lines.append(f"  and {len(faults) - _MOST_SHOWN} more")
    raise AssertionError("\n".join(lines))
