"""What a rank of `assert_same_training` reports for the comparison of the job's outputs."""

from dataclasses import dataclass, field

from pytest_ddp._protocol.encoding import Message
from pytest_ddp._protocol.jobs import HeldValue


@dataclass
class OwnLoss(Message):
    """What one backward pass began from, without the loss scale."""

    step: int
    value: float
    #: The length of its batch.
    rows: int


@dataclass
class SmallReduction(Message):
    """What a rank gave to an all_reduce of a few numbers, over all ranks."""

    place: str
    values: list[float]


@dataclass
class Evaluation(Message):
    """A DistributedSampler whose samples were not trained on."""

    #: The line that ran the model.
    place: str
    samples: int
    #: How many it deals out to all ranks together.
    dealt: int
    #: The ranks reduced or gathered something after it began, gradients aside.
    is_reduced: bool = False


@dataclass
class DroppedRow(Message):
    """A row that was logged to W&B at a step which the run had passed."""

    place: str
    step: int
    reached: int


@dataclass
class RankOutputs(Message):
    """The state that a rank holds at the end, and the evidence on where its numbers come from."""

    held: list[HeldValue] = field(default_factory=list)
    #: The numbers on its command line, in their order.
    arguments: list[float] = field(default_factory=list)
    #: The whole numbers in its variables, attributes and dicts as training began, by their names.
    settings: dict[str, list[int]] = field(default_factory=dict)
    losses: list[OwnLoss] = field(default_factory=list)
    #: A GradScaler has lowered its scale, after an overflow.
    has_overflowed: bool = False
    reductions: list[SmallReduction] = field(default_factory=list)
    evaluations: list[Evaluation] = field(default_factory=list)
    #: The first for each key.
    dropped: dict[str, DroppedRow] = field(default_factory=dict)
