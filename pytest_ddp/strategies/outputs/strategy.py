"""The `model_outputs` strategy draws a `ReplicaOutputs`."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

from hypothesis import strategies as st

from pytest_ddp._common.arguments import require_choice, require_count
from pytest_ddp.strategies.outputs.replica_outputs import ReplicaOutputs
from pytest_ddp.strategies.outputs.templates import CONTAINERS, LEAVES, ByReplica, Container

#: The keys that drawn dicts have, and so also the most items in any drawn container.
_KEYS = ("loss", "log", "logits", "hidden")
_LEAF_KINDS = (*LEAVES, "None")
_KINDS = (*_LEAF_KINDS, "dict", "list", "tuple", *CONTAINERS, "ByReplica")
_MAX_DEPTH = 3


def model_outputs(
    kinds: Iterable[str] | None = None, *, max_devices: int = 4
) -> st.SearchStrategy[ReplicaOutputs]:
    """Draw nested outputs made of the named `kinds`, or of all kinds. They shrink to a tensor.

    By default "ModelOutput" is included only if transformers is installed.
    """
    require_count("max_devices", max_devices, least=2)
    selected = _select_kinds(kinds)
    if "ModelOutput" in selected:
        # Build one now to import transformers, which takes seconds. Later, that would count
        # against Hypothesis's deadline for some example.
        CONTAINERS["ModelOutput"]({"logits": None})
    return _outputs(selected, max_devices)


def _select_kinds(kinds: Iterable[str] | None) -> list[str]:
    """Validate the `kinds` argument, and return the kinds that it stands for, simplest first."""
    has_transformers = find_spec("transformers") is not None
    if kinds is None:
        return [kind for kind in _KINDS if kind != "ModelOutput" or has_transformers]
    named = [kinds] if isinstance(kinds, str) else list(kinds)
    for kind in named:
        require_choice("a kind", kind, _KINDS)
    if not any(kind in _LEAF_KINDS for kind in named):
        raise ValueError(f"kinds={named} has no leaf to put in containers; add one, like 'tensor'")
    if "ModelOutput" in named and not has_transformers:
        raise ValueError("the kind 'ModelOutput' needs transformers; install it")
    return [kind for kind in _KINDS if kind in named]


@st.composite
def _outputs(draw: st.DrawFn, kinds: list[str], max_devices: int) -> ReplicaOutputs:
    template = draw(_templates(kinds, _MAX_DEPTH))
    devices = draw(st.integers(2, max_devices))
    batch_size = draw(st.sampled_from([4, 1, 2, 3, *range(5, 2 * max_devices + 2)]))
    return ReplicaOutputs(template, devices=devices, batch_size=batch_size)


@st.composite
def _templates(draw: st.DrawFn, kinds: list[str], depth: int) -> Any:
    """Draw a template with at most `depth` levels of containers."""
    leaves = [kind for kind in kinds if kind in _LEAF_KINDS]
    containers = [kind for kind in kinds if kind not in leaves]
    # The simplest leaf, usually a tensor, has extra weight. Without that, nearly every nested
    # output would hold something that raises. Containers have double weight.
    weighted = leaves[:1] * (len(leaves) // 2) + leaves
    if depth:
        weighted += containers + containers
    kind = draw(st.sampled_from(weighted))
    children = _templates(kinds, depth - 1)
    if kind in leaves:
        return None if kind == "None" else kind
    if kind == "ByReplica":
        return _vary_by_replica(draw, draw(children), children)
    if kind == "ModelOutput":
        # The first field is a tensor, because ModelOutput.__post_init__ tries to unpack a first
        # field that is not one when the others are None.
        return Container(kind, {"logits": "tensor", "hidden": draw(children)})
    items = draw(st.lists(children, max_size=len(_KEYS)))
    if kind in ("list", "tuple"):
        return items if kind == "list" else tuple(items)
    named = dict(zip(_KEYS, items, strict=False))
    return named if kind == "dict" else Container(kind, named)


def _vary_by_replica(draw: st.DrawFn, first: Any, anything: st.SearchStrategy[Any]) -> ByReplica:
    """Draw what the other replicas return: `first` with a small change, or anything at all."""
    if first and isinstance(first, dict | list | tuple) and draw(st.booleans()):
        if not isinstance(first, dict):
            return ByReplica(first, first[:-1])
        *kept, (_, last) = first.items()
        return ByReplica(first, dict(kept) | draw(st.sampled_from([{}, {"extra": last}])))
    return ByReplica(first, draw(anything))
