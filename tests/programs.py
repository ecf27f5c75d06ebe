"""Generating small distributed programs from a seed, and running them on real ranks.

A program is built from blocks in one global order, and each rank performs its part of every block
in that order, so it is sound. A wait may be put off, and a block may run in a thread that is
started earlier and joined later, since neither can block anybody. An odd seed then plants one
fault, of a kind that no timing can hide.
"""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

COLLECTIVES = ("all_reduce", "broadcast", "barrier", "all_gather", "reduce")
#: How a rank waits for a call that it has started.
WAITS = {
    "wait": lambda work: work.wait(),
    "timeout": lambda work: work.wait(timeout=timedelta(minutes=20)),
    "alias": lambda work: list(map(dist.Work.wait, [work])),
    "future": lambda work: work.get_future().then(lambda done: done.value()).wait(),
    "functional": functional.wait_tensor,
}


@dataclass
class Call:
    kind: str
    #: An index into the program's groups.
    group: int
    size: int = 2
    dtype: torch.dtype = torch.float32
    op: str = "SUM"
    #: The root, the destination or the source. None receives from any source.
    peer: int | None = None
    tag: int = 0
    #: A key of `WAITS`, or "blocking".
    wait: str = "blocking"
    #: How many further steps the rank takes before it waits.
    delay: int = 0


@dataclass
class InThread:
    steps: list
    pool: bool
    #: How many further steps the rank takes before it joins the thread.
    delay: int


@dataclass
class Program:
    size: int
    #: The members of each group; the first is the default group.
    groups: list
    #: Each rank's steps: a `Call`, an `InThread`, or seconds to sleep.
    steps: list
    fault: str = ""
    tags: int = field(default=1, repr=False)


def generate(seed):
    rng = random.Random(seed)
    size = rng.randint(2, 4)
    program = Program(size, [list(range(size))], [[] for _ in range(size)])
    shared = [0, *(_new_group(program, rng) for _ in range(rng.randint(0, 2)))]
    count = rng.randint(2, 8)
    cycle_at = rng.randrange(count) if seed % 8 == 1 else None
    for number in range(count):
        if number == cycle_at:
            _plant_cycle(program, rng)
        if rng.random() < 0.25:
            _add_thread_block(program, rng)
        else:
            _add_block(program, rng, rng.choice(shared), program.steps)
        if rng.random() < 0.08:  # Long enough for the other ranks to be seen waiting.
            rng.choice(program.steps).append(rng.choice([0.05, 0.45]))
    if seed % 2 and cycle_at is None:
        _plant_fault(program, rng)
    return program


def run(program):
    """Perform this rank's steps."""
    groups = [dist.group.WORLD, *(dist.new_group(ranks) for ranks in program.groups[1:])]
    _perform_all(program.steps[dist.get_rank()], groups, check=not program.fault)


def _new_group(program, rng, including=()):
    ranks = rng.sample(range(program.size), rng.randint(2, program.size))
    program.groups.append(sorted({*ranks, *including}))
    return len(program.groups) - 1


def _add_block(program, rng, group, steps):
    add = rng.choice([_add_collective, _add_collective, _add_message, _add_any_source])
    add(program, rng, group, steps)


def _add_thread_block(program, rng):
    """Threads get a group of their own, since two on one group would race."""
    group, inner = _new_group(program, rng), [[] for _ in range(program.size)]
    for _ in range(rng.randint(1, 3)):
        _add_block(program, rng, group, inner)
    for steps, own in zip(program.steps, inner, strict=True):
        if own and rng.random() < 0.75:
            steps.append(InThread(own, pool=rng.random() < 0.5, delay=rng.randint(0, 3)))
        else:
            steps.extend(own)


def _timing(rng, waits):
    wait = rng.choice(["blocking", "blocking", *waits])
    return {"wait": wait, "delay": 0 if wait == "blocking" else rng.randint(0, 3)}


def _add_collective(program, rng, group, steps):
    members, kind = program.groups[group], rng.choice(COLLECTIVES)
    root = rng.choice(members) if kind in ("broadcast", "reduce") else None
    call = Call(kind, group, rng.choice([1, 2, 6]), peer=root)
    waits = [wait for wait in WAITS if wait != "functional" or kind == "all_reduce"]
    for rank in members:
        steps[rank].append(replace(call, **_timing(rng, waits)))


def _add_message(program, rng, group, steps):
    source, target = rng.sample(program.groups[group], 2)
    call = Call("send", group, rng.choice([1, 2, 6]), peer=target, tag=rng.randint(0, 1))
    waits = ["wait", "timeout", "alias"]
    steps[source].append(replace(call, **_timing(rng, waits)))
    steps[target].append(replace(call, kind="recv", peer=source, **_timing(rng, waits)))


def _add_any_source(program, rng, group, steps):
    """Several ranks send to one, under a tag of their own, which takes messages as they come."""
    target, *others = rng.sample(program.groups[group], len(program.groups[group]))
    sources = [rng.choice(others) for _ in range(rng.randint(1, 4))]
    program.tags += 1
    call, waits = Call("send", group, peer=target, tag=program.tags), ["wait", "timeout", "alias"]
    for source in sources:
        steps[source].append(replace(call, **_timing(rng, waits)))
    peers = []
    for _ in sources:
        # A named source must have a message left even if every earlier recv took one of its.
        safe = [s for s in sources if sources.count(s) > peers.count(s) + peers.count(None)]
        peers.append(rng.choice([None, None, *safe[:1]]))
    named = any(peer is not None for peer in peers)
    for peer in peers:
        timing = {} if named and peer is None else _timing(rng, waits)
        steps[target].append(replace(call, kind="recv", peer=peer, **timing))


def _plant_cycle(program, rng):
    """Two ranks make two calls in opposite orders, and wait for each before the next."""
    pair = rng.sample(range(program.size), 2)
    parts = []
    for _ in range(2):
        group = _new_group(program, rng, including=pair)
        if rng.random() < 0.5:
            call = Call(rng.choice(["barrier", "all_reduce"]), group)
            parts.append(dict.fromkeys(program.groups[group], call))
        else:
            source, target = rng.sample(pair, 2)
            recv = Call("recv", group, peer=rng.choice([source, None]))
            parts.append({source: Call("send", group, peer=target), target: recv})
    for rank, steps in enumerate(program.steps):
        order = reversed(parts) if rank == pair[0] else parts
        wait = rng.choice(["blocking", "wait", "timeout", "alias"])
        calls = [replace(part[rank], wait=wait) for part in order if rank in part]
        threaded = calls and rng.random() < 0.3
        steps.extend([InThread(calls, pool=rng.random() < 0.5, delay=0)] if threaded else calls)
    program.fault = "cycle"


def _plant_fault(program, rng):
    lists = [*program.steps]
    lists += [step.steps for steps in program.steps for step in steps if isinstance(step, InThread)]
    places = [(s, i) for s in lists for i, step in enumerate(s) if isinstance(step, Call)]
    steps, index = rng.choice(places)
    call = steps[index]
    faults = {"missing call": [], "extra call": [call, call]}
    if call.kind != "barrier":
        faults["dtype"] = [replace(call, dtype=torch.int32)]
        faults["size"] = [
            replace(call, size=call.size + rng.choice([1, -1] if call.size > 1 else [1]))
        ]
    if call.kind in ("all_reduce", "reduce"):
        faults["op"] = [replace(call, op="MAX")]
    if call.kind in ("broadcast", "reduce"):
        others = [rank for rank in program.groups[call.group] if rank != call.peer]
        faults["root"] = [replace(call, peer=rng.choice(others))]
    if call.kind in ("send", "recv"):
        faults["tag"] = [replace(call, tag=1000)]
    else:
        other = "all_reduce" if call.kind == "barrier" else "barrier"
        faults["collective"] = [replace(call, kind=other, wait="blocking", delay=0)]
    program.fault = rng.choice(sorted(faults))
    steps[index : index + 1] = faults[program.fault]


def _perform_all(steps, groups, check):
    unfinished = []
    for number, step in enumerate(steps):
        if isinstance(step, Call):
            unfinished.append((number + step.delay, _start_call(step, groups, check)))
        elif isinstance(step, InThread):
            unfinished.append((number + step.delay, _start_thread(step, groups, check)))
        else:
            time.sleep(step)
        for entry in [entry for entry in unfinished if entry[0] <= number]:
            unfinished.remove(entry)
            entry[1]()
    for _, finish in unfinished:
        finish()


def _start_thread(step, groups, check):
    """Start it, and return the function that joins it."""
    if step.pool:
        pool = ThreadPoolExecutor(1)
        future = pool.submit(_perform_all, step.steps, groups, check)
        pool.shutdown(wait=False)
        return future.result
    errors = []

    def perform():
        try:
            _perform_all(step.steps, groups, check)
        except Exception as error:
            errors.append(error)

    def join():
        thread.join()
        for error in errors:
            raise error

    thread = threading.Thread(target=perform)
    thread.start()
    return join


def _start_call(call, groups, check):
    """Make the call, and return the function that waits for it and checks its result."""
    group = groups[call.group]
    receives = call.kind == "recv" or (call.kind == "broadcast" and call.peer != dist.get_rank())
    tensor = torch.full([call.size], 0 if receives else 1, dtype=call.dtype)
    if call.wait == "functional":
        handle = tensor = functional.all_reduce(tensor, call.op.lower(), group)
    else:
        handle = _invoke(call, tensor, group, call.wait != "blocking")

    def finish():
        if call.wait != "blocking":
            WAITS[call.wait](handle)
        if check and call.kind in ("recv", "broadcast", "all_reduce"):
            assert set(tensor.tolist()) == {group.size() if call.kind == "all_reduce" else 1}

    return finish


def _invoke(call, tensor, group, is_async):
    if call.kind == "send":
        return (dist.isend if is_async else dist.send)(tensor, call.peer, group, call.tag)
    if call.kind == "recv":
        return (dist.irecv if is_async else dist.recv)(tensor, call.peer, group, call.tag)
    op = getattr(dist.ReduceOp, call.op)
    arguments = {
        "barrier": (),
        "all_reduce": (tensor, op),
        "broadcast": (tensor, call.peer),
        "reduce": (tensor, call.peer, op),
        "all_gather": ([torch.empty_like(tensor) for _ in range(group.size())], tensor),
    }
    return getattr(dist, call.kind)(*arguments[call.kind], group=group, async_op=is_async)
