"""`assert_partitions` checks that the ranks' loaders divide a data set between them."""

from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

import torch.distributed as dist

from pytest_ddp._common.arguments import require_count
from pytest_ddp.checks.data.loaders import EpochLoaders, shuffles
from pytest_ddp.checks.data.sample_counts import require_each_sample_once, require_equal_steps
from pytest_ddp.checks.data.samples import read_epoch
from pytest_ddp.checks.support import world_size
from pytest_ddp.checks.support.failures import LikelyCause, failure
from pytest_ddp.checks.support.peers import Peers

_CHECK = "assert_partitions"
#: How many epochs must have one order before the shuffle counts as broken. A working shuffle of
#: just two samples does that about once in a million times.
_EPOCHS_TO_PROVE_SAME_ORDER = 21
_SAME_ORDER = LikelyCause(
    "the shuffle does not depend on the epoch",
    "call sampler.set_epoch(epoch) before each epoch, and let the sampler's seed include it",
)


def assert_partitions(
    loader: Iterable[Any] | Callable[[int], Iterable[Any]],
    *,
    dataset: Iterable[Any] | None = None,
    exact: bool = True,
    equal_steps: bool = True,
    shuffle: bool | None = None,
    epochs: int = 2,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Fail unless the ranks' shards cover the data set exactly once, in equal numbers of steps.

    Every rank must call it. `loader` is a DataLoader or a sampler, whose `set_epoch` the check
    calls; or a function from an epoch's number to its loader, which must do that itself. Pass the
    whole data set as `dataset` if the loader holds only this rank's part. `exact=False` allows less
    than one step's samples to be repeated or dropped. If the sampler shuffles, or `shuffle=True`,
    the order must change between epochs.
    """
    __tracebackhide__ = True
    peers = Peers.of(_CHECK, group)
    require_count(f"{_CHECK}: epochs", epochs)
    if not (isinstance(loader, Iterable) or callable(loader)):
        raise TypeError(
            f"{_CHECK} takes a DataLoader, a sampler, or a function from an epoch to one of them; "
            f"got a {type(loader).__name__}"
        )
    with closing(EpochLoaders(loader)) as loaders:
        orders = set()
        for epoch in range(max(epochs, _EPOCHS_TO_PROVE_SAME_ORDER)):
            epoch_loader = loaders.at(epoch)
            samples = read_epoch(peers, epoch_loader, dataset)
            any_rank_shuffles = any(peers.gather(shuffles(epoch_loader)).values())
            require_each_sample_once(samples, epoch, exact=exact)
            if equal_steps:
                require_equal_steps(samples, epoch)
            orders.add(repr(samples.steps))
            should_shuffle = any_rank_shuffles if shuffle is None else shuffle
            order_must_change = should_shuffle and len(samples.read_by_all()) > 1
            if epoch + 1 >= epochs and (len(orders) > 1 or not order_must_change):
                break
        else:
            raise failure("the loader shuffles, but every epoch has the same order", _SAME_ORDER)
    if peers.size == 1:
        world_size.nothing_compared(
            f"{_CHECK} compared no shards, since there is only one rank",
            "pass a group= of all the ranks that share the data",
        )
