"""What the ranks of `assert_survives_preemption` tell of each iteration, and of their saves."""

from dataclasses import dataclass, field
from typing import Literal

from pytest_ddp._protocol.encoding import Message

#: The `Sketch.kind` of a parameter that an optimizer updates.
WEIGHT = "weight"


@dataclass
class Sketch(Message):
    """A few numbers that stand for one value of a job's state, so that no step is stored whole.

    They are its projections on fixed random directions. So the distance between two sketches is
    about the root mean square of the difference between their tensors.
    """

    #: `WEIGHT`, or else as in `HeldValue`.
    kind: str
    name: str
    shape: list[int]
    #: For a single number, only that.
    projections: list[float]
    #: How far rounding alone may move it.
    rounding: float = 0.0
    #: Within one run it is the same for one tensor, by whichever variable that was reached.
    identity: int = field(default=0, compare=False)


@dataclass
class Iteration(Message):
    """One rank's passes, from the first until its gradients are used or cleared."""

    #: The optimizer step that it works towards, counted from this run's start.
    step: int
    #: By label, the state as it begins. A resumed run tells that only for its first steps.
    state: dict[str, Sketch] = field(default_factory=dict)
    #: A digest of the global generators as it begins, and whether they were used just before.
    generators: int = 0
    follows_draws: bool = False
    #: A hash of each sample; and if a loader gave them, their indices.
    samples: list[int] = field(default_factory=list)
    indices: list[int] = field(default_factory=list)
    #: The data set drew random numbers as it read them.
    is_augmented: bool = False
    #: If the loader shuffles by a random generator, the number of the first batch in its epoch.
    shuffled_position: int | None = None
    #: The state of the generator at each draw, by the user's line: for its inputs, and in models.
    input_draws: list[list[str]] = field(default_factory=list)
    model_draws: list[list[str]] = field(default_factory=list)
    #: The numbers in the parameter groups of the updates that end it, such as "lr of group 0".
    settings: dict[str, float] = field(default_factory=dict)


@dataclass
class LastState(Message):
    """By label, the state that a rank holds as its job ends."""

    state: dict[str, Sketch]


@dataclass
class JobFact(Message):
    """Something that a rank has seen once.

    That is the id of a W&B run, the target of a move that became a copy, a child process's id, or
    the common trainer that handles SIGTERM.
    """

    kind: Literal["wandb run", "copied", "child", "handler"]
    value: str


ResumeRecord = Iteration | LastState | JobFact
