"""What a rank reports for the comparison of a job's outputs, and for the audit."""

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
    #: By the id of each W&B run, the step that its next row would get.
    wandb_steps: dict[str, int] = field(default_factory=dict)


@dataclass
class Survey(Message):
    """What a rank tells the audit about its job."""

    #: The project's own modules that it has imported.
    sources: list[str] = field(default_factory=list)
    #: As `trainer_of` names the library that runs its loop; empty for a loop of the job's own.
    trainer: str = ""
    #: The user's lines that made its learning rate schedule, and began its first backward pass.
    schedule_at: str = ""
    backward_at: str = ""
    has_optimizer: bool = False
    #: An update has had a gradient, has had one that is not zero, and has changed a parameter.
    has_gradients: bool = False
    has_learned: bool = False
    has_moved: bool = False
