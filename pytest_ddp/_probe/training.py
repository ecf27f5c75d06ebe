"""Following a whole job's training: its optimizer steps, and the weights that it ends with."""

import functools
import signal
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from torch.optim import Optimizer

from pytest_ddp._common.stacks import users_place
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat.torch import replicas
from pytest_ddp._probe.optimizer_steps import around_each_step
from pytest_ddp.trace import events
from pytest_ddp.trace.journal import JournalWriter, now


def weights_file(folder: str, moment: str, rank: int) -> str:
    """Name the file with a rank's "first" or "last" weights.

    It holds a list with, for each parameter, its whole shape and the pieces that the rank has.
    """
    return str(os.path.join(folder, f"{moment}-{rank}.pt"))


class TrainingWatcher:
    """Writes an `OptimizerStepped` for each step, and sends the rank SIGTERM at one if asked to."""

    def __init__(self, journal: JournalWriter, rank: int, folder: str, sigterm_step: int) -> None:
        self._journal, self._rank, self._folder = journal, rank, folder
        self._sigterm_step = sigterm_step
        #: Each optimizer that was made, with whether it has stepped.
        self._optimizers: dict[Optimizer, bool] = {}
        self._hooks = ExitStack()
        self._hooks.enter_context(around_each_step(self._after_step, self._before_step))
        add_group = Optimizer.add_param_group

        @functools.wraps(add_group)
        def note_optimizer(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            self._optimizers.setdefault(optimizer, False)
            add_group(optimizer, *args, **kwargs)

        self._hooks.enter_context(mock.patch.object(Optimizer, "add_param_group", note_optimizer))

    def finish(self) -> None:
        """Stop watching, and save the weights as they are now."""
        self._hooks.close()
        stepped = [optimizer for optimizer, has in self._optimizers.items() if has]
        self._save("last", stepped or list(self._optimizers))

    def _before_step(self, optimizer: Optimizer) -> None:
        if not any(self._optimizers.values()):
            self._save("first", [*self._optimizers, optimizer])
        self._optimizers[optimizer] = True

    def _after_step(self, number: int) -> None:
        has_handler = callable(signal.getsignal(signal.SIGTERM))
        self._journal.write(events.OptimizerStepped(now(), number, has_handler, users_place()))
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
        weights = [(list(one.shape), replicas.own_pieces(one)) for one in ready if not one.is_meta]
        torch.save(weights, weights_file(self._folder, moment, self._rank))
