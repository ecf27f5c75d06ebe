"""Choosing the orders worth trying from what a run was seen to do."""

import itertools

from pytest_ddp._protocol.orders import FileOrder, LateResult, Order
from pytest_ddp._protocol.watch import Stop
from pytest_ddp._rules.ordering import Access, order_accesses
from pytest_ddp._rules.races import Pair, changes_files, unordered_pairs
from pytest_ddp._run.steering import Steering
from pytest_ddp.trace.events import CallBegan, Event, FileAccessed


def pairs_in(run: Steering) -> list[Pair]:
    """Return the unordered pairs of each step. The controller itself orders the steps."""
    pairs = []
    for step in run.steps:
        own = ([one for one in events if isinstance(one, FileAccessed)] for events in step.journals)
        active = [accesses for accesses in own if accesses]
        if len(active) > 1 and any(changes_files(one) for each in active for one in each):
            pairs += unordered_pairs(order_accesses(list(map(_without_rereads, step.journals))))
    return pairs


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


def _without_rereads(journal: list[Event]) -> list[Event]:
    """Let the opening of a file stand for the reads of it that follow with nothing between."""

    def file_read(event: Event) -> object:
        if isinstance(event, FileAccessed) and event.kind == "read":
            return event.thread, event.path
        return id(event)

    return [next(events) for _, events in itertools.groupby(journal, file_read)]


def _stop_at(access: Access) -> Stop:
    return Stop(access.rank, access.event.site, access.event.occurrence)
