"""Letting another process draw, as it imports the user's code, the numbers that this one drew.

It imports neither torch nor NumPy unless they are to be seeded.
"""

import importlib
import random
import sys
from collections.abc import Mapping
from typing import Any


def before_imports() -> dict[str, Any]:
    """Return the state of Python's generator, which does not remember its seed."""
    return {"python": random.getstate()}


def after_imports() -> dict[str, Any]:
    """Return the seeds with which the generators of torch and NumPy began, if they are loaded."""
    seeds = {}
    if hasattr(torch := sys.modules.get("torch"), "initial_seed"):
        seeds["torch"] = torch.initial_seed()  # type: ignore[union-attr]
    if hasattr(numpy_random := sys.modules.get("numpy.random"), "get_bit_generator"):
        # It has none once the code has seeded it, which that code will do again.
        sequence = getattr(numpy_random.get_bit_generator(), "seed_seq", None)  # type: ignore[union-attr]
        if sequence is not None:
            seeds["numpy"] = sequence.entropy
    return seeds


def apply(seeds: Mapping[str, Any]) -> None:
    """Set the generators from what the other two functions returned, after a trip through JSON."""
    if "python" in seeds:
        version, state, gauss = seeds["python"]
        random.setstate((version, tuple(state), gauss))
    if "torch" in seeds:
        import torch

        torch.default_generator.manual_seed(seeds["torch"])
    if "numpy" in seeds:
        generators: Any = importlib.import_module("numpy.random")
        generators.set_bit_generator(generators.MT19937(seeds["numpy"]))
