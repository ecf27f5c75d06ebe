"""Recording what the audit must know of a job: its source files, and whether it learns at all."""

import sys
from collections.abc import Iterator
from inspect import currentframe

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from pytest_ddp._common.stacks import is_users, positions_from, trainer_of, users_place
from pytest_ddp._compat.torch import passes
from pytest_ddp._probe import hooks, steps
from pytest_ddp._probe.last_step import Mark
from pytest_ddp._probe.recorders import Recorder, Subscription
from pytest_ddp._protocol.outputs import Survey
from pytest_ddp._state import tensors
from pytest_ddp.trace.journal import JournalWriter


class SurveyRecorder(Recorder):
    """It looks at tensors only until it has seen the job learn, as a rule in the first step."""

    def __init__(self, journal: JournalWriter) -> None:
        super().__init__(journal, ["survey"])
        self._result = Survey()
        self._before: Mark | None = None

    def subscriptions(self) -> Iterator[Subscription]:
        yield steps.optimizer_made, self._note_optimizer
        yield steps.gradients_ready, self._before_update
        yield steps.after_update, self._after_update
        yield hooks.before_backward, self._note_backward
        yield passes.before_each(LRScheduler, "__init__", self.guarded(self._note_schedule))

    def finish(self, *, is_complete: bool) -> None:
        if is_complete:
            self._result.sources = _source_files()
            self.journal.record(self._result)

    def _note_optimizer(self, _: Optimizer) -> None:
        self._result.has_optimizer = True

    def _note_schedule(self, *_: object) -> None:
        self._result.schedule_at = users_place()

    def _note_backward(self, _: object) -> None:
        if not self._result.backward_at:
            self._result.backward_at = users_place() or "a library"
            paths = (frame.f_code.co_filename for frame, *_ in positions_from(currentframe()))
            self._result.trainer = next(filter(None, map(trainer_of, paths)), "")

    def _before_update(self, update: steps.Update) -> None:
        result = self._result
        for parameter in () if result.has_learned else update.parameters:
            if parameter.grad is not None and passes.has_values(parameter.grad):
                result.has_gradients = True
                result.has_learned |= bool(tensors.dense_view(parameter.grad).any())
        self._before = None if result.has_learned or result.has_moved else Mark.of(update)

    def _after_update(self, update: steps.Update) -> None:
        if self._before is not None:
            self._result.has_moved |= Mark.of(update).sums != self._before.sums


def _source_files() -> list[str]:
    """List the project's modules. A package that was run with `-m` counts even if installed."""
    main = getattr(sys.modules.get("__main__"), "__package__", None) or ""
    found = []
    for name, module in list(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__")
        is_in_package = name.partition(".")[0] == main.partition(".")[0]
        if isinstance(path, str) and path.endswith(".py") and (is_users(path) or is_in_package):
            found.append(path)
    return found
