"""What the recorders in `_probe` hand over to the rules, each inside a `Recorded` event."""

from dataclasses import dataclass, field

from pytest_ddp._protocol.encoding import Message
from pytest_ddp._protocol.jobs import JobRecord
from pytest_ddp._protocol.outputs import RankOutputs, Survey


@dataclass
class TrainedModel(Message):
    """An outermost module that was called, and how it is distributed."""

    #: A digest of its parameters' shapes, and a number. It is the same for its replicas.
    name: str
    is_wrapped: bool
    #: As in `Parallelism`.
    data_ranks: list[int]
    model_ranks: list[int]
    #: For a model with no wrapper, a digest of its weights after the first step that followed a
    #: collective. Ranks with the same one have reduced their gradients by hand.
    reduced_to: str = ""


@dataclass
class Samples(Message):
    """The rows of a batch."""

    #: A hash of each row's content.
    keys: list[int] = field(default_factory=list)
    #: The rows are so varied that two samples are unlikely to be equal by chance.
    are_varied: bool = False
    #: All of its numbers are one and the same, so it only stands in for data.
    is_placeholder: bool = False


@dataclass
class RandomDraw(Message):
    """One call that filled a tensor with random numbers."""

    place: str
    shape: list[int]
    #: A digest of the generator's state before it. Equal states give equal numbers.
    state: str
    #: Nothing but training can be meant. Otherwise only its shape suggests that.
    is_certain: bool = False
    #: It was drawn within a model's forward pass, as dropout is.
    is_in_model: bool = False
    #: The ranks of each group over which it was then broadcast, and so shared on purpose.
    shared_with: list[list[int]] = field(default_factory=list)


@dataclass
class SharedInput(Message):
    """A module's input that tensor-parallel ranks may have in common."""

    module: str
    digest: str
    #: It is declared to be equal on them all. Otherwise the module is a dropout.
    must_agree: bool
    #: How many of the step's draws came before it.
    draws_before: int


@dataclass
class TrainedBatch(Message):
    """One forward pass that a backward pass went through."""

    model: str
    place: str
    inputs: Samples
    #: How many numbers its first input has.
    elements: int
    #: A digest of the loss.
    loss: str = ""
    #: The `Epoch.number` of the loader's batch that it was made from; 0 for none.
    epoch: int = 0
    #: Its input is another model's output, after an all_gather, and so equal on all ranks.
    is_gathered: bool = False
    draws: list[RandomDraw] = field(default_factory=list)
    shared_inputs: list[SharedInput] = field(default_factory=list)


@dataclass
class Augmentation(Message):
    """A generator's use while a data set's samples were read."""

    #: None for a loader that has no workers.
    worker: int | None
    generator: str
    #: A digest of its states before and after one batch.
    states: str


@dataclass
class Epoch(Message):
    """One pass through a loader, with the samples of it that were trained on."""

    place: str
    is_stream: bool
    #: It counts all of a rank's epochs, from 1.
    number: int = 0
    #: The class of the sampler, and the settings of a DistributedSampler or of a stream.
    sampler: str = ""
    settings: dict[str, int] = field(default_factory=dict)
    #: The sampler is known never to give an index twice.
    never_repeats: bool = False
    #: None if that is not known.
    shuffles: bool | None = None
    #: The size of the batches, if the last may be filled up with repeats; else 1.
    pads_to: int = 1
    #: A digest of what a map-style data set holds, and its length. Empty if that cannot be seen.
    dataset: str = ""
    size: int = 0
    model: str = ""
    is_finished: bool = False
    #: The model was given a part of each batch, as when each rank takes its own rows.
    is_cut: bool = False
    #: Its very batches were trained on a second time, in the same order.
    is_replayed: bool = False
    samples: Samples = field(default_factory=Samples)
    #: For each sample, its index in the data set and its worker, where those are known.
    indices: list[int] = field(default_factory=list)
    workers: list[int | None] = field(default_factory=list)
    augmentations: list[Augmentation] = field(default_factory=list)


@dataclass
class LoopRecord(Message):
    """All that one rank hands over."""

    models: dict[str, TrainedModel]
    batches: list[TrainedBatch]
    epochs: list[Epoch]

    def batches_of(self, model: str) -> list[TrainedBatch]:
        return [batch for batch in self.batches if batch.model == model]

    def epochs_of(self, model: str) -> list[Epoch]:
        return [epoch for epoch in self.epochs if epoch.model == model]


@dataclass
class Replica(Message):
    """Some parameters that should be equal on several ranks.

    A *state* is the digest of all their values, so two replicas are equal if their states are.
    """

    #: The rank's later records refer to it by this.
    number: int
    #: A digest of the parameters' names and shapes. Other models of its architecture have it too.
    signature: str
    #: This rank, and all that should have the replica, as the default group numbers them.
    rank: int
    ranks: list[int]
    #: What should keep them equal, as in `Parallelism`.
    wrapper: str = ""
    hook: str = ""
    tensor_parallel: bool = False
    #: For a single parameter that no wrapper or mesh covers, its name and its number of elements.
    unwrapped: str = ""
    elements: int = 0
    #: For such a parameter, a number that it shares with the others of its `nn.Module`.
    layer: int = 0
    #: It may be an expert's: the ranks have called all_to_all, and not in some other module.
    may_be_expert: bool = False


@dataclass
class ReplicaUpdate(Message):
    """An optimizer has updated parameters of a replica."""

    replica: int
    step: int
    place: str
    #: The replica's states.
    before: str
    after: str
    #: A digest of the gradients that were used.
    gradients: str
    #: The optimizer's learning rates and other plain settings.
    settings: dict[str, str]
    #: The first few trainable parameters that had no gradient.
    unused: list[str]
    #: A digest of the names of the parameters that were updated.
    names: str = ""


@dataclass
class ParameterSample(Message):
    """Enough of a parameter to tell how far it is from the same parameter on another rank."""

    digest: str
    #: Evenly spaced elements, and whether those are all of them.
    excerpt: list[float]
    is_whole: bool
    #: The sum of all elements.
    total: float


@dataclass
class ReplicaSample(Message):
    """A replica's parameters, by name, in one of its first states or in its last."""

    replica: int
    state: str
    parameters: dict[str, ParameterSample]
    is_final: bool = False


@dataclass
class GpuUse(Message):
    """The virtual GPUs that a rank has used, each by a name that is the same on all ranks."""

    #: The one with which it joined NCCL, or else the one that it selected.
    own: str
    #: For each other, its first tensor there, as in "cuda:0, loaded at train.py:41".
    others: dict[str, str]


Record = (
    JobRecord | RankOutputs | Survey | GpuUse | LoopRecord | Replica | ReplicaUpdate | ReplicaSample
)
