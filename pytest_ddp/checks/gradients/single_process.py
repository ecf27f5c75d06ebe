"""`assert_matches_single_process` checks that several ranks compute the gradients of one.

It runs a first `Trial` at the tolerance of the parameters' dtypes. A gap that this finds may still
be rounding, for two reasons: autocast and communication hooks compute in dtypes that the parameters
do not show, and an input right at the kink of a ReLU can fall on either side of it. So a second
trial decides, from slightly different weights, and with each gradient at the tolerance of the
least precise dtype on its own path. A real fault shows in both.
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
from pytest_ddp.checks.gradients.inputs import CHECK, TrialInputs
from pytest_ddp.checks.gradients.replica_run import trace_precision
from pytest_ddp.checks.gradients.trial import Finding, Trial
from pytest_ddp.checks.support import world_size
from pytest_ddp.checks.support.peers import Peers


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
    __tracebackhide__ = True
    peers = Peers.of(CHECK)
    require_function(f"{CHECK}: make_model", make_model)
    require_function(f"{CHECK}: wrap", wrap)
    require_count(f"{CHECK}: steps", steps)
    require_tolerance(f"{CHECK}: rtol", rtol)
    batch = _broadcast_batch(peers, batch)
    if data_group is not None:
        Peers.of(CHECK, data_group)
    inputs = TrialInputs(
        peers,
        make_model,
        wrap,
        loss,
        reference or loss,
        batch,
        steps,
        as_patterns(ignore),
        rtol,
        data_group,
    )
    trial = Trial(inputs)
    if finding := trial.first_finding():
        _decide_by_second_trial(inputs, trial, finding)
    is_divided = len(trial.replica.split.rows) > 1 or trial.replica.parallelism.tensor_parallel
    if not is_divided and reference is None:
        world_size.nothing_compared(
            f"{CHECK} compared one process with itself, since one rank had the whole batch and the "
            "whole model",
            "run it on at least 2 data-parallel or tensor-parallel ranks",
        )


def _decide_by_second_trial(inputs: TrialInputs, first_trial: Trial, first: Finding) -> None:
    """Fail unless the first trial's gap was rounding. Say so if it took a wider tolerance."""
    __tracebackhide__ = True
    precision = trace_precision(inputs)
    first_trial.free_models()
    if second := Trial(inputs, precision).first_finding():
        raise second.error
    if not first.may_be_rounding:
        raise first.error
    own_dtypes = first_trial.replica.dtypes
    widened = [name for name, dtype in precision.dtypes.items() if dtype != own_dtypes[name]]
    if set(widened) & set(first.names) and inputs.rtol is None:
        dtype = least_precise(precision.dtypes[name] for name in widened)
        cautions.remark(
            f"{CHECK} widened its tolerance to {100 * Tolerance.for_dtype(dtype).relative:.3g}% "
            f"for {abbreviate_list(widened)}, whose gradients pass through {dtype_name(dtype)}"
        )


def _broadcast_batch(peers: Peers, batch: Any) -> Any:
    """Return rank 0's batch, with each tensor on the device where this rank had its own.

    Ranks are seeded differently, so a random batch would otherwise differ between them.
    """
    __tracebackhide__ = True
    own = batches.columns(batch)
    on_cpu = [column.detach().cpu() if isinstance(column, Tensor) else column for column in own]
    received = iter(peers.broadcast(on_cpu))
    if len(set(peers.gather(len(own)).values())) > 1:
        raise ValueError(
            f"{CHECK}: batch has a different structure on some ranks; pass the same containers "
            "and keys on every rank"
        )

    def replace_column(column: Any) -> Any:
        if isinstance(column, Tensor):
            return next(received).to(column.device).requires_grad_(column.requires_grad)
        return next(received)

    return batches.map_columns(batch, replace_column)
