"""The record that `check_sync` keeps of one replica's optimizer steps.

A *state* here is the digest of all the replica's trainable parameters together, so two replicas
have equal weights exactly when they are in the same state.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pytest_ddp._probe.parallelism import Parallelism


class ParameterSummary(NamedTuple):
    """Enough of a parameter to tell how far it is from the same parameter on another rank."""

    digest: str
    #: Evenly spaced elements.
    excerpt: tuple[float, ...]
    #: The sum of all elements.
    total: float
    #: Whether the excerpt is the whole parameter.
    complete: bool


@dataclass(frozen=True, slots=True)
class StepRecord:
    """One optimizer step of a replica."""

    #: The states at the start and at the end of the step.
    before: str
    after: str
    #: The digest of all gradients that the step used.
    gradients: str
    #: The optimizers' learning rates and other plain settings.
    settings: Mapping[str, str]
    #: The first few trainable parameters that had no gradient.
    unused: Sequence[str]
    #: The line of the user's code that took the step, as in "train.py:41". It may be empty.
    call_site: str


@dataclass
class StepHistory:
    """The optimizer steps that one rank's replica took during a test."""

    #: A digest of the parameters' names and shapes. It is equal for the replicas of one model,
    #: but also for other models of the same architecture.
    signature: str
    #: What should have kept the replicas equal.
    parallelism: Parallelism = field(default_factory=Parallelism)
    steps: list[StepRecord] = field(default_factory=list)
    #: The state when the test ended, or None if the recording stopped before that.
    final: str | None = None
    #: By state and then by name, the parameters in the final state and in the earliest ones.
    summaries: dict[str, dict[str, ParameterSummary]] = field(default_factory=dict)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "StepHistory":
        """Rebuild a history from a dictionary of its fields, after a trip through JSON."""
        steps = [StepRecord(**step) for step in data["steps"]]
        summaries = {
            state: {name: ParameterSummary(*values) for name, values in by_name.items()}
            for state, by_name in data["summaries"].items()
        }
        return cls(
            data["signature"], Parallelism(**data["parallelism"]), steps, data["final"], summaries
        )

    def states(self) -> set[str | None]:
        """Return every state that the replica was seen in."""
        return {self.final, *(state for step in self.steps for state in (step.before, step.after))}
