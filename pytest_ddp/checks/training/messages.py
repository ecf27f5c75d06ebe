"""What the check tells the ranks of one run, and what each leaves behind, as files of JSON."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

from pytest_ddp._protocol.encoding import Message, decode, encode
from pytest_ddp.trace.records import RandomDraw

M = TypeVar("M", bound=Message)


@dataclass
class StoredPiece(Message):
    """The file with one rank's part of a parameter, throughout the first run."""

    path: str
    name: str
    whole_shape: list[int]
    offsets: list[int]
    shape: list[int]
    dtype: str
    gradient_dtype: str
    #: Equal for the pieces of one parameter on different ranks.
    identity: str
    #: Of its first values and its first gradient, and so equal for its replicas.
    digest: str
    #: The plain settings of its group at its first update.
    settings: dict[str, str]
    updates: int = 0


@dataclass
class TrainingPlan(Message):
    """The instructions for one run."""

    #: Where its ranks write.
    folder: str
    #: The pieces of each parameter in the first run. None in that run itself.
    baseline: list[list[StoredPiece]] | None
    rtol: float | None
    ignore: list[str]


@dataclass
class Difference(Message):
    """One way in which a parameter's training is not the first run's."""

    #: It counts the updates of this parameter, from 1.
    step: int
    kind: Literal["unpaired", "start", "rate", "gradient", "update", "end"]
    name: str
    #: What follows the parameter's name in a sentence, with `{here}` and `{there}` for the runs.
    text: str
    #: As a share of the first run's gradient or update.
    relative_error: float = 0.0
    #: The gradient is just this multiple of the first run's.
    factor: float | None = None
    elements: int = 0
    #: Names the piece, and hashes its gradient and its values, to tell whether replicas agree.
    piece: str = ""
    gradient: str = ""
    values: str = ""
    #: For a learning rate, this run's and then the first run's from this step on.
    rates: list[float] = field(default_factory=list)
    settings: str = ""
    #: It is so small that one activation on the other side of a kink, as ReLU has, could cause it.
    is_slight: bool = False


@dataclass
class StepSamples(Message):
    """What one rank has trained on in one step."""

    step: int
    keys: list[int] = field(default_factory=list)
    elements: int = 0
    losses: list[str] = field(default_factory=list)
    is_placeholder: bool = False
    draws: list[RandomDraw] = field(default_factory=list)


@dataclass
class RankTraining(Message):
    """What a rank leaves when its job has ended."""

    rank: int = 0
    #: In the first run.
    pieces: list[StoredPiece] = field(default_factory=list)
    #: In later runs: for each parameter, its partner's position in the baseline and its updates.
    updates: list[list[int]] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    steps: int = 0
    #: In the first run, some parameter has had a gradient, or has changed.
    has_learned: bool = False
    #: The name of the least precise dtype that was computed in.
    precision: str = "float64"
    #: How many numbers went into its modules.
    activations: int = 0
    batch_norms: list[str] = field(default_factory=list)
    wrapper: str = ""
    #: As in `Parallelism`; a rank that holds hand-made slices counts as sharing its batch with all.
    data_ranks: list[int] = field(default_factory=list)
    model_ranks: list[int] = field(default_factory=list)
    #: Why the recording stopped early, if it did.
    problem: str = ""


def write(path: Path, message: Message) -> None:
    """Add a message to a file, as one line."""
    with path.open("ab") as file:
        file.write(encode(message)[0] + b"\n")


def read(path: Path, kind: type[M]) -> list[M]:
    """Return the messages of this kind in a file, which need not exist."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    return [one for one in map(decode, lines) if isinstance(one, kind)]
