"""Running the user's training for `assert_resumes`: without a break, up to a save, or from one."""

import gc
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch

from pytest_ddp._common import cautions
from pytest_ddp._common.random_state import RandomState
from pytest_ddp._state.store import TensorStore
from pytest_ddp.checks.checkpoints.snapshots import SnapshotComparer, StateSnapshot, take_snapshot
from pytest_ddp.checks.support.peers import Peers


class Continuation(NamedTuple):
    """The state of a run from the point of the checkpoint onwards."""

    #: Right after the load or, in an uninterrupted run, where the save would be.
    at_checkpoint: StateSnapshot
    #: After each further step.
    after_steps: list[StateSnapshot]

    @property
    def snapshots(self) -> list[StateSnapshot]:
        return [self.at_checkpoint, *self.after_steps]


@dataclass(frozen=True)
class TrainingRuns:
    """The functions and step counts given to `assert_resumes`. Every rank must make each run."""

    peers: Peers
    make: Callable[[], Any]
    step: Callable[[Any, int], object]
    save: Callable[[Any, Path], object]
    load: Callable[[Any, Path], object]
    before: int
    after: int
    ignore: tuple[str, ...]
    comparer: SnapshotComparer
    store: TensorStore

    def run_uninterrupted(self, start: RandomState) -> tuple[StateSnapshot, Continuation]:
        """Take all steps without a save. Return the initial state, and the rest of the run."""
        __tracebackhide__ = True
        initial, state = self._run_to_checkpoint(start)
        return initial, self._run_from_checkpoint(state)

    def run_and_save(self, start: RandomState, folder: Path) -> RandomState:
        """Take the first steps and save. Return the random generators' state after the save."""
        __tracebackhide__ = True
        _, state = self._run_to_checkpoint(start)
        self.save(state, folder)
        self.peers.barrier()
        return RandomState.now()

    def load_and_run(self, folder: Path, random_state: RandomState | None) -> Continuation:
        """Load into new state, restore `random_state` if it is given, and take the last steps."""
        __tracebackhide__ = True
        # As in a new process, the new weights must not happen to be the old ones.
        seed = random.getrandbits(31) + 1
        random.seed(seed)
        numpy.random.seed(seed)
        torch.manual_seed(seed)
        state = self._make()
        loaded = self.load(state, folder)
        # A `load` that works in place may return anything, such as load_state_dict's result.
        if type(loaded) is type(state):
            state = loaded
        if random_state is not None:
            random_state.restore()
        return self._run_from_checkpoint(state)

    def _make(self) -> Any:
        __tracebackhide__ = True
        if self.store.is_large:
            gc.collect()  # The last run's model, if its wrapper has a cycle of references.
        return self.make()

    def _run_to_checkpoint(self, start: RandomState) -> tuple[StateSnapshot, Any]:
        """Make state and take the first steps. Return a snapshot from before, and the state."""
        __tracebackhide__ = True
        start.restore()
        state = self._make()
        initial = take_snapshot(state, self.ignore, self.store)
        for number in range(self.before):
            self.step(state, number)
        changes = self.comparer.differences(
            take_snapshot(state, self.ignore, self.store), initial, positions=True
        )
        has_trained = any(change.kind != "attribute" for change in changes)
        if not any(self.peers.gather(has_trained).values()):
            cautions.cannot_compare(
                f"assert_resumes: {self.before} steps changed nothing in this "
                f"{type(state).__name__}, so any load would pass; let `make` return the model and "
                "optimizer that `step` trains"
            )
        return initial, state

    def _run_from_checkpoint(self, state: Any) -> Continuation:
        __tracebackhide__ = True
        at_checkpoint = take_snapshot(state, self.ignore, self.store)
        after_steps = []
        for number in range(self.before, self.before + self.after):
            result = self.step(state, number)
            after_steps.append(take_snapshot(state, self.ignore, self.store, result))
        return Continuation(at_checkpoint, after_steps)
