"""One parameter's update by an optimizer, as a rank sees it, and what is done with each."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from pytest_ddp._compat.torch import wrappers
from pytest_ddp._state import tensors
from pytest_ddp.checks.training.messages import RankTraining


@dataclass(eq=False)
class Tracked:
    """A parameter that an optimizer has begun to update."""

    parameter: Tensor
    name: str
    #: The optimizer's group that it is in, as of its latest update.
    group: dict[str, Any]
    #: Whether its gradient is final as the step begins.
    has_final_gradient: bool
    updates: int = 0

    @property
    def values(self) -> Tensor:
        """This rank's part of it, in its own memory."""
        return tensors.dense_view(self.parameter)

    @property
    def offsets(self) -> list[int]:
        pieces = wrappers.own_pieces(self.parameter)
        return pieces[0][0] if pieces else [0] * self.parameter.ndim

    @property
    def gradient(self) -> Tensor | None:
        """This rank's part of its gradient. None also for one that is not yet summed over ranks."""
        gradient = self.parameter.grad
        layouts = [getattr(one, "placements", None) for one in (gradient, self.parameter)]
        return (
            None if gradient is None or layouts[0] != layouts[1] else tensors.dense_view(gradient)
        )

    @property
    def rate(self) -> float:
        rate = self.group.get("lr")
        return math.nan if rate is None else float(rate)

    @property
    def settings(self) -> dict[str, str]:
        plain = {k: v for k, v in self.group.items() if isinstance(v, int | float | tuple)}
        return {name: repr(value) for name, value in plain.items() if not name.endswith("lr")}


class Role(Protocol):
    """What a rank does with the updates: store them in the first run, or compare them later."""

    def before_step(self, stepped: list[Tracked], precision: torch.dtype) -> None:
        """The gradients are made, and each parameter's `updates` counts this one already."""

    def after_step(self, stepped: list[Tracked], precision: torch.dtype) -> None:
        """The parameters have their new values."""

    def finish(self, result: RankTraining) -> None:
        """The job has ended."""
