"""Recording one replica's `StepHistory` from optimizer hooks, without any communication."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pytest_ddp.checks.replicas.step_history import ParameterSummary, StepHistory, StepRecord
from pytest_ddp.checks.support import tensors
from pytest_ddp.checks.support.digests import digest_tensor, digest_texts
from pytest_ddp.checks.support.state_entries import comparable_copy, state_entries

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

    def __init__(self, module: nn.Module, is_replica: Callable[[], bool], *, sharded: bool) -> None:
        """Recording stops for good at the first step at which `is_replica()` is false."""
        self.module = module
        self._is_replica, self._sharded = is_replica, sharded
        self._ever_trainable: set[str] = set()
        shapes = (f"{name} {list(one.shape)}" for name, one in self._parameters().items())
        self.history = StepHistory(digest_texts(shapes), sharded)
        self._stopped = False
        self._master_copy_optimizers: set[Optimizer] = set()
        self._latest_summaries: dict[str, ParameterSummary] = {}
        self._updated_in_step: set[str] = set()

    def is_updated_by(self, optimizer: Optimizer) -> bool:
        """Tell whether `optimizer` holds any of the module's own parameters."""
        ids = set(map(id, optimizer_parameters(optimizer)))
        return not ids.isdisjoint(map(id, self.module.parameters()))

    def adopt_if_master_copies(self, optimizer: Optimizer) -> None:
        """Count `optimizer`'s steps too, if it has as many elements as the module trains.

        It then probably holds master copies, as in mixed precision. The training loop copies those
        into the module after the step, so the result shows only at the next step or at the end.
        """
        trainable = (one for one in self.module.parameters() if one.requires_grad)
        if _count_elements(optimizer_parameters(optimizer)) == _count_elements(trainable):
            self._master_copy_optimizers.add(optimizer)

    def before_step(self, optimizer: Optimizer, call_site: str) -> None:
        """Begin a new step, unless this optimizer's step is part of the current one."""
        updated = self._parameters_updated_by(optimizer)
        if not updated or self._stopped:
            return
        if not self._is_replica() or _is_capturing_cuda_graph():
            self._stopped = True
        elif not self.history.steps or self._updated_in_step & updated.keys():
            self._updated_in_step = set()
            state = self._read_state(self._parameters())
            step = StepRecord(
                before=state, after=state, gradients="", settings={}, unused=(), call_site=call_site
            )
            self.history.steps.append(step)

    def after_step(self, optimizer: Optimizer) -> None:
        """Add what this optimizer did to the current step."""
        updated = self._parameters_updated_by(optimizer)
        if not updated or self._stopped or not self.history.steps:
            return
        self._updated_in_step |= updated.keys()
        step = self.history.steps[-1]
        gradients = (_summarize(one.grad).digest for one in updated.values())
        unused = [name for name, one in updated.items() if one.requires_grad and one.grad is None]
        self.history.steps[-1] = replace(
            step,
            after=self._read_state(updated),
            gradients=digest_texts([step.gradients, *gradients]),
            settings={**_plain_settings(optimizer), **step.settings},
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
        """Return the parameters that have replicas and have ever been trainable, by name.

        They are looked up each time, since replacing or unfreezing one after wrapping is a common
        mistake.
        """
        entries = state_entries(self.module, ["parameter"], replicated_only=True)
        self._ever_trainable |= {entry.name for entry in entries if entry.value.requires_grad}
        return {
            entry.name: entry.value
            for entry in entries
            if entry.name in self._ever_trainable
            if not self._sharded or tensors.replica_group(entry.value) is not None
        }

    def _parameters_updated_by(self, optimizer: Optimizer) -> dict[str, Tensor]:
        if not self.is_updated_by(optimizer):
            return self._parameters() if optimizer in self._master_copy_optimizers else {}
        ids = set(map(id, optimizer_parameters(optimizer)))
        return {name: one for name, one in self._parameters().items() if id(one) in ids}

    def _read_state(self, changed: Mapping[str, Tensor]) -> str:
        """Read the `changed` parameters anew, and return the state of the whole replica."""
        summaries = self._latest_summaries | {
            name: _summarize(one) for name, one in changed.items()
        }
        self._latest_summaries = summaries
        state = digest_texts(sorted(f"{name} {one.digest}" for name, one in summaries.items()))
        max_states = max(2, _MAX_SUMMARIES // max(1, len(summaries)))
        if len(self.history.summaries) < max_states:
            self.history.summaries[state] = summaries
        return state


def optimizer_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [one for group in optimizer.param_groups for one in group["params"]]


def _summarize(tensor: Tensor | None) -> ParameterSummary:
    value = comparable_copy(tensor)
    if isinstance(value, str):
        return ParameterSummary(digest=value, excerpt=(), total=0.0, complete=True)
    flat = (torch.view_as_real(value) if value.is_complex() else value).reshape(-1)
    stride = max(1, math.ceil(len(flat) / _EXCERPT_LENGTH))
    excerpt = tuple(flat[::stride].double().tolist())
    total = float(flat.double().sum())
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
