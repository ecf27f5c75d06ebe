"""`Trace`: the ranks' events, and the views of them that a rule reads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from pytest_ddp._common.stacks import Frame
from pytest_ddp.trace import events
from pytest_ddp.trace.calls import DDP_CONSTRUCTOR, GATHER_GROUP, Call
from pytest_ddp.trace.finding import Finding

E = TypeVar("E")


@dataclass(frozen=True)
class Collective:
    """One call of a collective, of `send` or of `recv`, whether the user or a library made it."""

    #: As torch.distributed names it, such as "all_reduce".
    name: str
    #: The global ranks of its group.
    group: tuple[int, ...]
    #: The shapes and dtypes of the tensors that this rank gives, or else of those that it takes.
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]
    #: What made it on the user's behalf, such as "DDP backward" or "all_gather_object"; or "".
    via: str
    #: The user's line, as in "train.py:41".
    where: str
    _stack: tuple[Frame, ...] = field(default=(), repr=False, compare=False)


@dataclass(frozen=True)
class Batch:
    """The input of one forward pass that a backward pass went through."""

    #: The shapes of the tensors that the model was given.
    shapes: tuple[tuple[int, ...], ...]
    where: str

    @property
    def size(self) -> int:
        """The length of its first tensor, or 0 if it has none."""
        return self.shapes[0][0] if self.shapes else 0


@dataclass(frozen=True)
class FileAccess:
    """One operation on a file or a folder."""

    #: Such as "read", "create", "write", "rename" or "delete".
    kind: str
    #: Absolute. For a rename, the new name.
    path: str
    where: str


@dataclass
class Step:
    """One optimizer step, with all that the rank did since the step before it ended."""

    #: It counts from 1.
    number: int
    #: The line that calls `optimizer.step()`.
    where: str
    #: One for each parameter group of each optimizer that took part.
    learning_rates: list[float] = field(default_factory=list)
    collectives: list[Collective] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)


class RankTrace:
    """What one rank did, in its order."""

    def __init__(self, rank: int, recorded: Sequence[events.Event]) -> None:
        self.rank = rank
        #: In the journal's own form, which is not public.
        self.events = recorded

    def __repr__(self) -> str:
        return f"<RankTrace of rank {self.rank}>"

    def events_of(self, kind: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, kind)]

    def records_of(self, kind: type[E]) -> list[E]:
        recorded = (event.record for event in self.events_of(events.Recorded))
        return [record for record in recorded if isinstance(record, kind)]

    @cached_property
    def collectives(self) -> list[Collective]:
        """All of its calls, also those before the first step and after the last."""
        return [event for event in self._body if isinstance(event, Collective)]

    @cached_property
    def files(self) -> list[FileAccess]:
        """What its Python code, `torch.save` and safetensors did with files."""
        accesses = (event for event in self._body if isinstance(event, events.FileAccessed))
        return [FileAccess(access.kind, access.path, access.place) for access in accesses]

    @cached_property
    def steps(self) -> list[Step]:
        """Its optimizer steps. The first leaves out the collectives that only set training up."""
        steps: list[Step] = []
        calls: list[Collective] = []
        batches: list[Batch] = []
        setup: list[Collective] = []
        for event in self._body:
            if isinstance(event, Collective):
                calls.append(event)
            elif isinstance(event, events.TrainingBegan) and not steps:
                setup, calls = calls, []
            elif isinstance(event, events.BatchTrained):
                batches.append(Batch(event.shapes, event.place))
            elif isinstance(event, events.OptimizerStepped):
                if not steps or steps[-1].number != event.number:
                    steps.append(Step(event.number, event.place))
                steps[-1].learning_rates += event.learning_rates
                steps[-1].collectives += (call for call in calls if call.via != DDP_CONSTRUCTOR)
                steps[-1].batches += batches
                calls, batches = [], []
        # A call before the first forward pass belongs to the loop if it comes up again. Its line
        # alone does not tell, since all that a trainer does comes from the line with `fit()`.
        in_loop = {_origin(call) for step in steps[1:] for call in step.collectives}
        if steps:
            steps[0].collectives[:0] = (c for c in setup if _origin(c) in in_loop)
        return steps

    @cached_property
    def _body(self) -> list[events.Event | Collective]:
        """The events since the user's code proper began, with a view in place of each call."""
        begins = (n for n, event in enumerate(self.events) if isinstance(event, events.BodyBegan))
        return list(_with_collectives(self.events[next(begins, 0) :]))


class Trace:
    """What all ranks did in one test, Hypothesis example, or run of a function or script."""

    def __init__(self, recorded: Iterable[Sequence[events.Event]]) -> None:
        #: In the order of their global ranks.
        self.ranks = [RankTrace(rank, own) for rank, own in enumerate(recorded)]

    def __repr__(self) -> str:
        return f"<Trace of {len(self.ranks)} ranks>"

    def why_unchecked(self) -> str:
        """After a rule has run, say why its silence proves nothing, if there is a reason."""
        # A `cached_property` keeps its value under its own name, once it has been read.
        read = {name for rank in self.ranks for name in vars(rank)}
        if any(isinstance(e, events.RecordingStopped) for rank in self.ranks for e in rank._body):
            return "cannot see all collectives, since their recording has stopped"
        if read & {"steps", "collectives", "files"} == {"steps"} and not any(
            rank.steps for rank in self.ranks
        ):
            return "reads the steps, and no optimizer took one; train with a torch.optim.Optimizer"
        return ""


#: A pure function that yields what it finds wrong in a trace, the first cause first.
Rule = Callable[[Trace], Iterable[Finding]]


def _origin(call: Collective) -> object:
    return call.name, call.where, call._stack


def _with_collectives(recorded: Sequence[events.Event]) -> Iterator[events.Event | Collective]:
    refused = {event.serial for event in recorded if isinstance(event, events.CallRefused)}
    views: dict[Call, Collective] = {}  # A loop's calls share one `Call`, and so one view.
    for event in recorded:
        if not isinstance(event, events.CallBegan):
            yield event
        elif event.serial not in refused and _is_the_programs(call := event.call):
            yield views.get(call) or views.setdefault(call, _view_of(call))


def _is_the_programs(call: Call) -> bool:
    """Leave out what the journal records as a call only so that a deadlock in it is found."""
    return call.kind not in ("init_process_group", "new_group") and call.group.label != GATHER_GROUP


def _view_of(call: Call) -> Collective:
    specs = [spec for payload in call.gives or call.takes for spec in payload]
    shapes, dtypes = tuple(spec.dims for spec in specs), tuple(spec.dtype for spec in specs)
    return Collective(
        call.kind, call.group.members, shapes, dtypes, call.via, call.place, call.stack
    )
