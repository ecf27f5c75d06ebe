"""A rank of the first run, which stores each parameter's gradients and values."""

import math
import shutil
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor

from pytest_ddp._common.unpatched import os
from pytest_ddp._state import tensors
from pytest_ddp._state.compare import rms
from pytest_ddp._state.hashing import digest_tensor
from pytest_ddp.checks.training import storage
from pytest_ddp.checks.training.messages import RankTraining, StoredPiece
from pytest_ddp.checks.training.storage import StoredParameter, Summary
from pytest_ddp.checks.training.updates import Tracked

#: The bytes of the disk that are left free.
_SPARE = 1 << 28


class Leader:
    """The `Role` in the first run."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pieces: dict[Tracked, StoredPiece] = {}
        self._gradient_sums: dict[Tracked, float | None] = {}
        self._counts: Counter[str] = Counter()
        self._problem, self._has_learned = "", False

    def before_step(self, stepped: list[Tracked], precision: torch.dtype) -> None:
        needed = 3 * sum(one.values.nbytes for one in stepped)
        if not self._problem and shutil.disk_usage(self._folder).free < needed + _SPARE:
            self._problem = (
                f"the disk of {self._folder} is nearly full at step {stepped[0].updates}"
            )
        for one in () if self._problem else stepped:
            piece, gradient = self._pieces.get(one) or self._add(one), one.gradient
            piece.updates = one.updates
            storage.write_tensor(piece, "gradient", one.updates, gradient)
            self._gradient_sums[one] = None if gradient is None else _sum_of_squares(gradient)

    def after_step(self, stepped: list[Tracked], precision: torch.dtype) -> None:
        for one in () if self._problem else stepped:
            piece, values, gradient = self._pieces[one], one.values, self._gradient_sums[one]
            gap = StoredParameter([piece]).measure(values, piece.offsets, "values", one.updates - 1)
            change = gap.error**2 * values.numel()
            sums = (
                gradient or 0.0,
                change if math.isfinite(change) else 0.0,
                _sum_of_squares(values),
            )
            self._has_learned |= bool(gradient or change)
            summary = Summary(gradient is not None, one.rate, *sums, torch.finfo(precision).eps)
            storage.write_tensor(piece, "values", one.updates, values)
            storage.write_summary(piece, one.updates, summary)

    def finish(self, result: RankTraining) -> None:
        for one, piece in self._pieces.items():
            is_intact = not one.parameter.is_meta and list(one.values.shape) == piece.shape
            storage.write_tensor(piece, "end", 0, one.values if is_intact else None)
        result.pieces, result.problem = list(self._pieces.values()), self._problem
        result.has_learned = self._has_learned

    def _add(self, one: Tracked) -> StoredPiece:
        values, gradient = one.values, one.gradient
        mesh = getattr(one.parameter, "device_mesh", None)
        owners = os.getpid() if mesh is None else mesh.mesh.flatten().tolist()
        digest = f"{digest_tensor(values)} {gradient is not None and digest_tensor(gradient)}"
        piece = self._pieces[one] = StoredPiece(
            path=str(self._folder / f"{os.getpid()}-{len(self._pieces)}.bin"),
            name=one.name,
            whole_shape=list(one.parameter.shape),
            offsets=one.offsets,
            shape=list(values.shape),
            dtype=tensors.dtype_name(values.dtype),
            gradient_dtype=tensors.dtype_name((values if gradient is None else gradient).dtype),
            identity=self._numbered(f"{one.parameter.shape} {owners}"),
            digest=self._numbered(digest),
            settings=one.settings,
        )
        storage.write_tensor(piece, "values", 0, values)
        return piece

    def _numbered(self, text: str) -> str:
        """Tell this rank's parameters apart that the text alone does not."""
        self._counts[text] += 1
        return f"{text} {self._counts[text]}"


def _sum_of_squares(tensor: Tensor) -> float:
    return rms(tensor, finite_only=True) ** 2 * tensor.numel()
