"""Following a whole job's training: its optimizer steps, and the weights that it ends with."""

import signal
from contextlib import ExitStack

import torch
from torch.optim import Optimizer

from pytest_ddp._common.unpatched import os
from pytest_ddp._compat.torch import wrappers
from pytest_ddp._probe import steps
from pytest_ddp.trace import events
from pytest_ddp.trace.journal import JournalWriter, now


def weights_file(folder: str, moment: str, rank: int) -> str:
    """Name the file with a rank's "first" or "last" weights.

    It holds a list with, for each parameter, its whole shape and the pieces that the rank has.
    """
    return str(os.path.join(folder, f"{moment}-{rank}.pt"))


class TrainingWatcher:
    """Saves the first and the last weights, and sends the rank SIGTERM at a step if asked to."""

    def __init__(self, journal: JournalWriter, rank: int, folder: str, sigterm_step: int) -> None:
        self._journal, self._rank, self._folder = journal, rank, folder
        self._sigterm_step = sigterm_step
        #: Each optimizer that was made, with whether it has stepped.
        self._optimizers: dict[Optimizer, bool] = {}
        self._hooks = ExitStack()
        self._hooks.enter_context(steps.optimizer_made.subscribed(self._note_optimizer))
        self._hooks.enter_context(steps.before_update.subscribed(self._before_update))
        self._hooks.enter_context(steps.step_ended.subscribed(self._after_step))

    def finish(self) -> None:
        """Stop watching, and save the weights as they are now."""
        self._hooks.close()
        stepped = [optimizer for optimizer, has in self._optimizers.items() if has]
        self._save("last", stepped or list(self._optimizers))

    def _note_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers.setdefault(optimizer, False)

    def _before_update(self, update: steps.Update) -> None:
        optimizer = update.optimizer
        if not any(self._optimizers.values()):
            self._save("first", [*self._optimizers, optimizer])
        self._optimizers[optimizer] = True

    def _after_step(self, number: int) -> None:
        if number == self._sigterm_step:
            self._journal.write(events.FaultInjected(now(), "SIGTERM"))
            signal.raise_signal(signal.SIGTERM)
            self._journal.write(events.SignalHandled(now()))

    def _save(self, moment: str, optimizers: list[Optimizer]) -> None:
        if not self._folder:
            return
        groups = (group for one in optimizers for group in vars(one).get("param_groups", ()))
        parameters = {id(tensor): tensor for group in groups for tensor in group["params"]}
        ready = (one for one in parameters.values() if not torch.nn.parameter.is_lazy(one))
        weights = [(list(one.shape), wrappers.own_pieces(one)) for one in ready if not one.is_meta]
        torch.save(weights, weights_file(self._folder, moment, self._rank))
