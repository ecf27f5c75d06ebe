"""`assert_matches_single_process` checks that several ranks compute the gradients of one.

It runs a first `Trial` at the tolerance of the parameters' dtypes. A gap that this finds may still
be rounding, for two reasons: autocast and communication hooks compute in dtypes that the parameters
do not show, and an input right at the kink of a ReLU can fall on either side of it. So a second
trial decides, at the tolerance of all dtypes in use and from slightly different weights. A real
fault shows in both.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pytest_ddp._common.arguments import require_count, require_function, require_tolerance
from pytest_ddp._compat.torch.precision import dtypes_used
from pytest_ddp.checks.gradients.model_under_test import ModelUnderTest
from pytest_ddp.checks.gradients.trial import NeedsSecondTrial, Trial, TrialInputs
from pytest_ddp.checks.support import batches
from pytest_ddp.checks.support.name_patterns import as_patterns
from pytest_ddp.checks.support.peers import Peers

_CHECK = "assert_matches_single_process"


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
) -> None:
    """Fail unless `batch`, split over the ranks, gives the gradients that it gives one rank.

    Every rank must call it. Rank 0's `batch` is used, and is split along dim 0. The model is
    `wrap(make_model())`. `loss(model, batch)` returns a scalar, and may use collectives and run
    backward passes of its own. The same code, or `reference` in place of `loss`, then runs on the
    whole batch while torch.distributed reports a world of one rank. `ignore` takes patterns of
    parameter names. `rtol` is the relative tolerance; the default depends on the dtypes in use.
    """
    __tracebackhide__ = True
    peers = Peers.of(_CHECK)
    require_function(f"{_CHECK}: make_model", make_model)
    require_function(f"{_CHECK}: wrap", wrap)
    require_count(f"{_CHECK}: steps", steps)
    require_tolerance(f"{_CHECK}: rtol", rtol)
    batch = _broadcast_batch(peers, batch)
    _require_splittable(batch, peers.size)
    inputs = TrialInputs(
        peers, make_model, wrap, loss, reference or loss, batch, as_patterns(ignore), rtol
    )
    try:
        Trial(inputs).run(steps)
    except NeedsSecondTrial as first_trial:
        definite_failure = first_trial.definite_failure
    else:
        return
    Trial(inputs, _dtypes_on_all_ranks(inputs)).run(steps)
    if definite_failure is not None:
        raise definite_failure


def _dtypes_on_all_ranks(inputs: TrialInputs) -> set[torch.dtype]:
    """Build a model and run one backward pass, to see which dtypes any rank computes in."""
    __tracebackhide__ = True

    def build_and_run() -> None:
        model = ModelUnderTest.build(inputs.make_model, inputs.wrap)
        model.backward(inputs.loss, inputs.own_batch())

    return set().union(*inputs.peers.gather(dtypes_used(build_and_run)).values())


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
            f"{_CHECK}: batch has a different structure on some ranks; pass the same containers "
            "and keys on every rank"
        )

    def replace_column(column: Any) -> Any:
        if isinstance(column, Tensor):
            return next(received).to(column.device).requires_grad_(column.requires_grad)
        return next(received)

    return batches.map_columns(batch, replace_column)


def _require_splittable(batch: Any, world_size: int) -> None:
    __tracebackhide__ = True
    sizes = batches.row_counts(batch)
    if len(sizes) != 1 or sizes[0] < world_size:
        raise ValueError(
            f"{_CHECK}: batch must hold tensors of one size along dim 0, with a row for each of "
            f"the {world_size} ranks; got the sizes {sizes}. Keep any other tensor out of batch, "
            "and let `loss` refer to it directly"
        )
