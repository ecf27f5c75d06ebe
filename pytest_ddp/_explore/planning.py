"""Choosing the orders worth trying from what a run was seen to do."""

from pytest_ddp._protocol.watch import FileOrder, LateResult, Order, Stop
from pytest_ddp._rules.races import Access, Pair, unordered_pairs
from pytest_ddp._run.steering import Steering
from pytest_ddp.trace.events import CallBegan


def pairs_in(run: Steering) -> list[Pair]:
    """Return the unordered pairs of each step. The controller itself orders the steps."""
    return [pair for trace in run.traces for pair in unordered_pairs(trace)]


def plan_orders(run: Steering) -> list[Order]:
    """Return the orders, with those first that are most likely to show something new."""
    ranked: list[tuple[tuple[int, int], Order]] = []
    for earlier, later, repeat in pairs_in(run):
        # The order that was seen is tried too, since the earlier access may have been far ahead.
        turned = FileOrder(_stop_at(later), _stop_at(earlier))
        ranked += [((repeat, 0), turned), ((repeat, 1), turned.reversed())]
    sites = (event.call.async_site for _, event in run.events() if isinstance(event, CallBegan))
    ranked += [((0, 0), LateResult(site)) for site in dict.fromkeys(sites) if site]
    return list(dict.fromkeys(order for _, order in sorted(ranked, key=lambda pair: pair[0])))


def _stop_at(access: Access) -> Stop:
    return Stop(access.rank, access.event.site, access.event.occurrence)
