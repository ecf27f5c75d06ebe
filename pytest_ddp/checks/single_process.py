"""`assert_matches_single_process` checks that several ranks compute the gradients of one.

It runs a first trial at the tolerance of the parameters' dtypes. A gap that this finds may still be
rounding, for two reasons: autocast and communication hooks compute in dtypes that the parameters do
not show, and an input right at the kink of a ReLU can fall on either side of it. So a second trial
decides, from slightly different weights, and with each gradient at the tolerance of the least
precise dtype on its own path. A real fault shows in both.

`gradient_trials` runs a trial, and `gradient_faults` judges it.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp._common import cautions
from pytest_ddp._common.arguments import require_count, require_function, require_tolerance
from pytest_ddp._common.text import abbreviate_list
from pytest_ddp._state import batches
from pytest_ddp._state.compare import Tolerance, least_precise
from pytest_ddp._state.state_entries import as_patterns
from pytest_ddp._state.tensors import dtype_name
from pytest_ddp.checks.gradient_faults import Trial, judge
from pytest_ddp.checks.gradient_trials import CHECK, TrialRunner
from pytest_ddp.checks.peers import Peers, nothing_compared
from pytest_ddp.trace.finding import raise_unless_accepted

__tracebackhide__ = True


def assert_matches_single_process(
    make_model: Callable[[], nn.Module],
    loss: Callable[[Any, Any], Any],
    batch: Any,
    *,
    wrap: Callable[[Any], Any] = DistributedDataParallel,
    steps: int = 3,
    reference: Callable[[Any, Any], Any] | None = None,
    ignore: str | Iterable[str] = (),
    rtol: float | None = None,
    data_group: dist.ProcessGroup | None = None,
) -> None:
    """Fail unless `batch`, split over the ranks, gives the gradients that it gives one rank.

    Every rank must call it. Rank 0's `batch` is used, and is split along dim 0. The model is
    `wrap(make_model())`. `loss(model, batch)` returns a scalar, and may use collectives and run
    backward passes of its own. The same code, or `reference` in place of `loss`, then runs on the
    whole batch while torch.distributed reports a world of one rank. `ignore` takes patterns of
    parameter names. `rtol` is the relative tolerance; the default depends on the dtypes in use.
    The batch is split between the members of `data_group`; by default, between all ranks but those
    that the wrapped model makes tensor-parallel.
    """
    peers = Peers.of(CHECK)
    require_function(f"{CHECK}: make_model", make_model)
    require_function(f"{CHECK}: wrap", wrap)
    require_count(f"{CHECK}: steps", steps)
    require_tolerance(f"{CHECK}: rtol", rtol)
    batch, patterns = _broadcast_batch(peers, batch), as_patterns(ignore)
    if data_group is not None:
        Peers.of(CHECK, data_group)
    runner = TrialRunner(
        peers, make_model, wrap, loss, reference or loss, batch, steps, patterns, rtol, data_group
    )
    trial = runner.run()
    if trial.first_mismatches():
        trial = _deciding_trial(trial, runner.run_second())
    raise_unless_accepted(judge(trial), from_error=trial.error)
    if len(trial.row_counts) == 1 and not trial.parallelism.tensor_parallel and reference is None:
        nothing_compared(
            f"{CHECK} compared one process with itself, since one rank had the whole batch and the "
            "whole model",
            "run it on at least 2 data-parallel or tensor-parallel ranks",
        )


def _deciding_trial(first: Trial, second: Trial) -> Trial:
    """Return the second, unless only the first has a gap that is too wide for any rounding.

    If it took a wider tolerance to pass, say so.
    """
    if second.first_mismatches():
        return second
    mismatches = first.first_mismatches()
    if not all(mismatch.may_be_rounding for mismatch in mismatches):
        return first
    widened = [name for name, dtype in second.dtypes.items() if dtype != first.dtypes[name]]
    if second.rtol is None and any(mismatch.name in widened for mismatch in mismatches):
        dtype = least_precise(second.dtypes[name] for name in widened)
        cautions.remark(
            f"{CHECK} widened its tolerance to {100 * Tolerance.for_dtype(dtype).relative:.3g}% "
            f"for {abbreviate_list(widened)}, whose gradients pass through {dtype_name(dtype)}"
        )
    return second


def _broadcast_batch(peers: Peers, batch: Any) -> Any:
    """Return rank 0's batch, with each tensor on the device where this rank had its own.

    Ranks are seeded differently, so a random batch would otherwise differ between them.
    """
    own = batches.columns(batch)
    on_cpu = [column.detach().cpu() if isinstance(column, Tensor) else column for column in own]
    received = iter(peers.broadcast(on_cpu))
    if not peers.agree_on(len(own)):
        raise ValueError(
            f"{CHECK}: batch has a different structure on some ranks; pass the same containers "
            "and keys on every rank"
        )

    def replace_column(column: Any) -> Any:
        if isinstance(column, Tensor):
            return next(received).to(column.device).requires_grad_(column.requires_grad)
        return next(received)

    return batches.map_columns(batch, replace_column)
