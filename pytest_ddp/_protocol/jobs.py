"""What a check of a whole job asks of its ranks in the request, and what they put in the journal.

Weights and gradients are too large for the journal. They stay in files, and a `StoredShard` refers
to them.
"""

import itertools
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from pytest_ddp._protocol.encoding import Message
from pytest_ddp._protocol.resumes import ResumeRecord

SAME_TRAINING, PREEMPTION = "assert_same_training", "assert_survives_preemption"
Row = TypeVar("Row")


@dataclass(frozen=True)
class JobStart(Message):
    """What the ranks are told for each run of a `Job`, whatever the check."""

    #: With the test's name and the rank, it makes the seed.
    salt: str = ""
    #: The optimizer step after which the job is ended, or 0.
    last_step: int = 0
    #: The folder for this run's marks of its steps and, if it is resumed, that of the first run.
    marks: str = ""
    first_marks: str = ""


@dataclass
class StoredShard(Message):
    """One rank's part of a tensor, in a file. Later versions may follow there, as a series."""

    path: str
    dtype: str
    shape: list[int]
    #: Where it begins in the whole tensor, and in the file.
    offsets: list[int]
    whole_shape: list[int]
    position: int = 0


@dataclass
class HeldValue(Message):
    """One rank's tensor or number, of the state that a job holds."""

    #: "parameter", "buffer", "optimizer state", "optimizer setting", "schedule", "loss scale", or
    #: "copy" for a tensor in a list or a dict that has the shapes of a model.
    kind: str
    #: It begins with the job's variable, as in "ema.head.bias". The label is unique in a rank.
    name: str
    label: str
    #: It is a parameter that an optimizer updates.
    is_trained: bool = False
    shard: StoredShard | None = None
    number: float = 0


@dataclass
class PreemptionPlan(Message):
    """For one run of `assert_survives_preemption`."""

    #: If given, each rank stores its weights in this folder, and records its iterations.
    folder: str = ""
    #: It is the run with which the others are compared.
    is_whole: bool = False
    #: If given, the whole run keeps its random states in this folder, and a resumed run gets one.
    random_states: str = ""
    #: For each rank, the optimizer step at whose end it gets SIGTERM.
    sigterm_steps: list[int] = field(default_factory=list)
    #: The signal also goes to the children in its process group.
    signals_children: bool = False
    #: If not 0, each rank is killed as the update of this step begins.
    kill_step: int = 0


@dataclass
class StoredWeights(Message):
    """The parameters of a rank's optimizers, before they were trained and as the job ended."""

    first: list[StoredShard]
    last: list[StoredShard]


@dataclass
class TrainedShard(Message):
    """One rank's part of a parameter, throughout the first run of `assert_same_training`."""

    name: str
    #: Three series. Number n has the values after n updates, and the gradient and the summary of
    #: the update that starts from them. The last of the values are those at the job's end.
    values: StoredShard
    gradients: StoredShard
    summaries: StoredShard
    #: Equal for the shards of one parameter on different ranks.
    identity: str
    #: Of its first values and its first gradient, and so equal for its replicas.
    digest: str
    is_ignored: bool
    updates: int = 0


#: An "order" is a permutation.
DrawKind = Literal["numbers", "order", "dropout"]


@dataclass
class DrawSite(Message):
    """A line at which a rank has drawn random numbers."""

    #: The same on all ranks and in all runs.
    key: str
    kind: DrawKind
    place: str
    #: The file that has all its draws, and the shape of the first.
    path: str
    shape: list[int]
    #: In how many steps it drew, and how many numbers in the first of those.
    steps: int = 0
    elements: int = 0
    #: Gradients were on, as they are not in an evaluation.
    is_for_training: bool = False
    #: Of all its draws.
    digest: int = 0


@dataclass
class ReplayedSite(Message):
    """Where the draws of a larger run are, for each share of its batch."""

    paths: list[str]
    #: The dimension that has a row for each sample. None if the first share's are taken whole.
    dim: int | None


@dataclass
class Replay(Message):
    """The random numbers of a larger run, for a run on fewer ranks."""

    sites: dict[str, ReplayedSite]
    #: For each rank of the smaller run, the number of its share of the global batch.
    shares: list[int]
    #: Each rank has every Nth sample of a batch, as from a DistributedSampler, and not one slice.
    is_interleaved: bool

    @property
    def joins_rows(self) -> bool:
        return any(site.dim is not None for site in self.sites.values())

    def joined(self, by_rank: list[list[Row]]) -> list[Row]:
        """Return the rows of the ranks' batches in the order of the global batch."""
        parts = itertools.zip_longest(*by_rank) if self.is_interleaved else by_rank
        return [row for rows in parts for row in rows if row is not None]


@dataclass
class Fairness(Message):
    """What a run changes in the job, beyond what every run does."""

    smooths_kinks: bool = False
    norms_each_sample: bool = False
    in_float32: bool = False
    replay: Replay | None = None


@dataclass
class TrainingPlan(Message):
    """For one run of `assert_same_training`."""

    #: Where the first run is stored.
    folder: str
    rtol: float | None
    ignore: list[str]
    #: The shards of each parameter in the first run. None in that run itself.
    baseline: list[list[TrainedShard]] | None = None
    fairness: Fairness = field(default_factory=Fairness)
    #: The job's clocks and memory readings are off, which shows the outputs that come from them.
    skews_clock: bool = False


#: "timing" is an update that comes in another step, and "count" one that only one run makes. Only
#: the rule can find "left out", "samples" and "setting", which take all ranks to see.
DifferenceKind = Literal[
    "unpaired", "start", "left out", "samples", "timing", "rate", "setting", "buffer", "gradient",
    "update", "count", "end",
]  # fmt: skip
#: In the text of a `ParameterDifference`, they stand for the later run and for the first.
HERE, THERE = "{here}", "{there}"


@dataclass
class ParameterDifference(Message):
    """One way in which a parameter's training is not the first run's."""

    step: int
    kind: DifferenceKind
    name: str
    #: What follows the parameter's name in a sentence.
    text: str
    #: As a share of the first run's gradient or update.
    relative_error: float = 0.0
    #: The gradient is just this multiple of the first run's, and has so many elements.
    factor: float | None = None
    elements: int = 0
    #: Names the shard, and hashes its gradient and its values, to tell whether replicas agree.
    shard: str = ""
    gradient: str = ""
    values: str = ""
    #: It is so small that one activation on the other side of a kink, as ReLU has, could cause it.
    is_slight: bool = False
    #: For a learning rate, this run's and the first run's.
    rates: list[float] = field(default_factory=list)
    #: For an update, whether the optimizer was given the first run's own gradient.
    had_same_gradient: bool = False


@dataclass
class StepSamples(Message):
    """What one rank has trained on for one update."""

    step: int = 0
    #: A hash of each sample, and how many numbers they have in all.
    keys: list[int] = field(default_factory=list)
    elements: int = 0
    losses: list[str] = field(default_factory=list)
    is_placeholder: bool = False
    #: The line of an all_gather of features for the loss, if no collective took gradients back.
    gathered_at: str = ""
    #: The numbers in the optimizer's parameter groups, but for the learning rate.
    settings: dict[str, list[float]] = field(default_factory=dict)


@dataclass
class RankTraining(Message):
    """What a rank of `assert_same_training` knows when its job has ended."""

    rank: int = 0
    steps: int = 0
    #: The epsilon of the least precise dtype that was computed in.
    epsilon: float = 0.0
    #: The line from which BatchNorm first ran in training mode.
    batch_norm: str = ""
    draws: list[DrawSite] = field(default_factory=list)
    #: The class of an `IterableDataset` that has drawn random numbers in a worker.
    random_stream: str = ""
    wrapper: str = ""
    #: The numbers of steps that its learning rate schedules were given, by the argument's name.
    schedule: dict[str, int] = field(default_factory=dict)
    #: As in `Parallelism`; a rank that holds hand-made slices counts as sharing its batch with all.
    data_ranks: list[int] = field(default_factory=list)
    model_ranks: list[int] = field(default_factory=list)
    #: In the first run: what it stored, whether any parameter had a gradient, had one that is not
    #: zero, and changed; and the step at which the disk had too little room, if it did.
    shards: list[TrainedShard] = field(default_factory=list)
    has_gradients: bool = False
    has_learned: bool = False
    has_moved: bool = False
    full_at: int = 0
    #: In later runs: the positions in the baseline of the parameters that it trained.
    paired: list[int] = field(default_factory=list)


JobPlan = TrainingPlan | PreemptionPlan
JobRecord = ResumeRecord | StoredWeights | ParameterDifference | StepSamples | RankTraining
