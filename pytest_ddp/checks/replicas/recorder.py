"""Recording one replica's `StepHistory` from optimizer hooks, without any communication."""

import math
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pytest_ddp._probe.parallelism import Parallelism
from pytest_ddp._state import tensors
from pytest_ddp._state.digests import digest_tensor, digest_texts
from pytest_ddp._state.state_entries import comparable
from pytest_ddp.checks.replicas.step_history import ParameterSummary, StepHistory, StepRecord

_EXCERPT_LENGTH = 32
#: About how many parameter summaries a history keeps. Later states have only their digest.
_MAX_SUMMARIES = 2000
_MAX_UNUSED_NAMES = 8


class StepRecorder:
    """Records the optimizer steps of one replica.

    A recorded step lasts until some parameter is about to be updated for a second time. So several
    optimizers that each update their own parameters make one step together. So do an optimizer and
    one that wraps it, as ZeRO does, because both begin before either has ended.
    """

    def __init__(
        self,
        parameters: Callable[[], Mapping[str, Tensor]],
        parallelism: Callable[[], Parallelism],
        is_replica: Callable[[], bool] = lambda: True,
    ) -> None:
        """Recording stops for good at the first step at which `is_replica()` is false."""
        self.parameters = parameters
        self._parallelism, self._is_replica = parallelism, is_replica
        #: Nothing says that its parameters have replicas. They do if another rank's begin equal.
        self.is_guess = False
        self._max_summaries = _MAX_SUMMARIES
        self._ever_trainable: set[str] = set()
        shapes = (f"{name} {list(one.shape)}" for name, one in self._parameters().items())
        self.history = StepHistory(digest_texts(shapes))
        self._stopped = False
        self._master_copy_optimizers: set[Optimizer] = set()
        self._latest_summaries: dict[str, ParameterSummary] = {}
        self._latest_settings: dict[str, str] = {}
        self._updated_in_step: set[str] = set()

    @classmethod
    def of(cls, parameters: Mapping[str, Tensor], parallelism: Parallelism) -> "StepRecorder":
        return cls(lambda: parameters, lambda: parallelism)

    @classmethod
    def guess(cls, name: str, parameter: Tensor, among: int) -> "StepRecorder":
        """Record one of `among` parameters, to be paired only with one of equal first values."""
        recorder = cls.of({name: parameter}, Parallelism())
        recorder.is_guess, recorder._max_summaries = True, _MAX_SUMMARIES // among
        recorder.history.signature += _summarize(parameter).digest
        return recorder

    def holds_any(self, ids: Set[int]) -> bool:
        """Tell whether any of its parameters has one of these ids."""
        return any(id(one) in ids for one in self.parameters().values())

    def adopt_if_master_copies(self, optimizer: Optimizer) -> None:
        """Count `optimizer`'s steps too, if it has as many elements as the module trains.

        It then probably holds master copies, as in mixed precision. The training loop copies those
        into the module after the step, so the result shows only at the next step or at the end.
        """
        trainable = (one for one in self.parameters().values() if one.requires_grad)
        if _count_elements(optimizer_parameters(optimizer)) == _count_elements(trainable):
            self._master_copy_optimizers.add(optimizer)

    def before_step(self, optimizer: Optimizer, stepped: Set[int], call_site: str) -> None:
        """Begin a new step, unless this optimizer's step is part of the current one.

        `stepped` has the ids of the optimizer's parameters.
        """
        updated = self._updated_by(optimizer, stepped)
        if not updated or self._stopped:
            return
        if not self._is_replica() or _is_capturing_cuda_graph():
            self._stopped = True
        elif not self.history.steps or self._updated_in_step & updated.keys():
            self._updated_in_step = set()
            if not self.history.steps:
                self.history.parallelism = self._parallelism()
            state = self._read_state(self._parameters())
            step = StepRecord(
                before=state, after=state, gradients="", settings={}, unused=(), call_site=call_site
            )
            self.history.steps.append(step)

    def after_step(self, optimizer: Optimizer, stepped: Set[int]) -> None:
        """Add what this optimizer did to the current step."""
        updated = self._updated_by(optimizer, stepped)
        if not updated or self._stopped or not self.history.steps:
            return
        self._updated_in_step |= updated.keys()
        step = self.history.steps[-1]
        gradients = (_summarize(one.grad).digest for one in updated.values())
        unused = [name for name, one in updated.items() if one.requires_grad and one.grad is None]
        settings = {**_plain_settings(optimizer), **step.settings}
        if settings != self._latest_settings:  # Steps with equal settings share them.
            self._latest_settings = settings
        self.history.steps[-1] = replace(
            step,
            after=self._read_state(updated),
            gradients=digest_texts([step.gradients, *gradients]),
            settings=self._latest_settings,
            unused=[*step.unused, *unused][:_MAX_UNUSED_NAMES],
        )

    def finish(self) -> StepHistory:
        """Record the final state, and return the history."""
        history = self.history
        if not self._stopped:
            self._latest_summaries = {}
            history.final = self._read_state(self._parameters())
            history.summaries[history.final] = self._latest_summaries
            if self._master_copy_optimizers and history.steps:
                history.steps[-1] = replace(history.steps[-1], after=history.final)
        return history

    def _parameters(self) -> dict[str, Tensor]:
        """Return the parameters that have ever been trainable, by name."""
        parameters = self.parameters()
        self._ever_trainable |= {name for name, one in parameters.items() if one.requires_grad}
        return {name: one for name, one in parameters.items() if name in self._ever_trainable}

    def _updated_by(self, optimizer: Optimizer, stepped: Set[int]) -> dict[str, Tensor]:
        if optimizer in self._master_copy_optimizers:
            return self._parameters()
        return {name: one for name, one in self._parameters().items() if id(one) in stepped}

    def _read_state(self, changed: Mapping[str, Tensor]) -> str:
        """Read the `changed` parameters anew, and return the state of the whole replica."""
        summaries = self._latest_summaries | {
            name: _summarize(one) for name, one in changed.items()
        }
        self._latest_summaries = summaries
        state = digest_texts(sorted(f"{name} {one.digest}" for name, one in summaries.items()))
        max_states = max(2, self._max_summaries // max(1, len(summaries)))
        if len(self.history.summaries) < max_states:
            self.history.summaries[state] = summaries
        return state


def optimizer_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [one for group in optimizer.param_groups for one in group["params"]]


def _summarize(tensor: Tensor | None) -> ParameterSummary:
    value = comparable(tensor)
    if isinstance(value, str):
        return ParameterSummary(digest=value, excerpt=(), total=0.0, complete=True)
    flat = (torch.view_as_real(value.resolve_conj()) if value.is_complex() else value).reshape(-1)
    stride = max(1, math.ceil(len(flat) / _EXCERPT_LENGTH))
    excerpt = tuple(flat[::stride].double().tolist())
    total = sum(float(chunk.double().sum()) for chunk in tensors.chunks(flat))
    return ParameterSummary(digest_tensor(value), excerpt, total, len(excerpt) == len(flat))


def _plain_settings(optimizer: Optimizer) -> dict[str, str]:
    """Return the settings that are numbers or tuples, and the learning rate even as a tensor."""
    return {
        f"param_groups[{number}].{name}": repr(value)
        for number, group in enumerate(optimizer.param_groups)
        for name, value in group.items()
        if isinstance(value, int | float | tuple) or name == "lr"
    }


def _count_elements(parameters: Iterable[Tensor]) -> int:
    return sum(one.numel() for one in parameters if not nn.parameter.is_lazy(one))


def _is_capturing_cuda_graph() -> bool:
    """Tell whether a CUDA graph is being captured, which ends the recording.

    No tensor may be read during the capture, and replays of the graph call no optimizer hook.
    """
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
