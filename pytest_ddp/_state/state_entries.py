"""Listing training state as named entries, which checks compare between ranks or between runs.

A model gives an entry for each parameter, gradient and buffer. An optimizer gives one for each
setting and for each state of each parameter. Names leave out the prefixes that wrappers add, so
a model has the same entries with and without DDP. A check's `ignore=` takes patterns of these
names, such as "head.*".
"""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pytest_ddp._common.text import without_addresses
from pytest_ddp._compat.torch import wrappers
from pytest_ddp._state import tensors
from pytest_ddp._state.object_contents import (
    LoaderPosition,
    PossibleState,
    Unreadable,
    contents_of,
    is_plain,
    join_names,
)

#: A "value" is any other tensor or plain value. An "attribute" is a number or a helper's tensor
#: on an arbitrary object, and need not be training state at all: it may be a timer.
#: A "position" is the number of batches that a loader has yielded.
EntryKind = Literal[
    "parameter",
    "gradient",
    "buffer",
    "optimizer state",
    "optimizer setting",
    "value",
    "attribute",
    "position",
]
#: What stands for a lazy tensor, or one on the meta device.
NO_DATA = "a tensor without data"
#: float64 holds every integer below this exactly.
_EXACT_INTEGER_LIMIT = 2**53


@dataclass(frozen=True, eq=False)
class StateEntry:
    """One named tensor or value of the training state."""

    kind: EntryKind
    #: What `ignore=` is matched against. Gradients and optimizer state have their parameter's name.
    name: str
    #: The live object, not a copy.
    value: Any
    #: For optimizer state, its key in the parameter's state, such as "exp_avg".
    state_key: str = ""

    @property
    def label(self) -> str:
        """The words by which a message refers to this entry."""
        if self.kind == "gradient":
            return f"the gradient of {self.name}"
        if self.kind == "position":
            return f"the position of the loader {self.name}"
        if self.state_key:
            return f"the optimizer's {self.state_key} for {self.name}"
        return f"{self.kind} {self.name}" if self.name else "the value"


def comparable(value: Any) -> Tensor | str:
    """Return an entry's value as a dense tensor, which may be a view of it, or as a text."""
    if isinstance(value, Tensor):
        if nn.parameter.is_lazy(value) or value.is_meta:
            return NO_DATA
        return tensors.dense_view(value)
    if isinstance(value, float) or (type(value) is int and abs(value) < _EXACT_INTEGER_LIMIT):
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    return repr(value) if is_plain(value) else without_addresses(repr(value))


def state_entries(
    obj: object,
    kinds: Collection[str],
    *,
    replicated_only: bool = False,
    by_value: bool = False,
    with_prefixes: bool = False,
) -> list[StateEntry]:
    """List the entries of these kinds in `obj`. No two of them have the same label.

    `replicated_only` leaves out what each rank is meant to keep for itself: the tensors that DDP
    was told to ignore, and ZeRO's optimizer state. It also refuses an iterator inside `obj`.
    `by_value` takes every object apart, where otherwise only what looks like training state counts.
    `with_prefixes` begins a name with its module's or optimizer's, even if there is only one.
    """
    contents = list(contents_of(list(obj) if isinstance(obj, Iterator) else obj, by_value=by_value))
    modules = _distinct_modules(contents)
    entries: list[StateEntry] = []
    per_rank_ids: set[int] = set()
    for name, module in modules:
        prefix = name if with_prefixes or len(modules) > 1 else ""
        entries += _module_entries(module, prefix)
        if by_value:
            entries += _extra_state_entries(module, prefix)
        if replicated_only:
            per_rank_ids |= wrappers.ignored_by_ddp(module)
    names_by_id = {id(entry.value): entry.name for entry in entries}
    optimizers = [(name, value) for name, value in contents if isinstance(value, Optimizer)]
    for name, optimizer in optimizers:
        prefix = name if with_prefixes or len(optimizers) > 1 else ""
        entries += _optimizer_entries(optimizer, prefix, names_by_id, replicated_only)
    entries += _other_entries(contents, refuse_iterators=replicated_only)
    parameters = [entry for entry in entries if entry.kind == "parameter"]
    entries += [StateEntry("gradient", entry.name, entry.value.grad) for entry in parameters]
    per_rank_names = {entry.name for entry in entries if id(entry.value) in per_rank_ids}
    return _with_unique_labels(
        entry for entry in entries if entry.kind in kinds and entry.name not in per_rank_names
    )


def comparable_values(obj: object) -> dict[str, Tensor | str]:
    """Take any object apart, and return each of its values, gradients aside, by its label."""
    kinds = [kind for kind in get_args(EntryKind) if kind != "gradient"]
    entries = state_entries(obj, kinds, by_value=True)
    return {entry.label: comparable(entry.value) for entry in entries}


def named_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield `module` and its submodules, under the names that they would have without wrappers."""
    by_torch_name = {"": (prefix, module)}
    yield prefix, module
    for torch_name, child in list(module.named_modules())[1:]:
        parent_torch_name, _, attribute = torch_name.rpartition(".")
        name, parent = by_torch_name[parent_torch_name]
        if not wrappers.is_wrapper_attribute(parent, attribute):
            name = join_names(name, attribute)
        by_torch_name[torch_name] = name, child
        yield name, child


def _distinct_modules(contents: Sequence[tuple[str, Any]]) -> list[tuple[str, nn.Module]]:
    """Return each module once, under its first name, in the order of their last occurrences."""
    by_id = {
        id(value): (name, value)
        for name, value in reversed(contents)
        if isinstance(value, nn.Module)
    }
    return list(reversed(by_id.values()))


def _module_entries(module: nn.Module, prefix: str) -> Iterable[StateEntry]:
    """List a module's parameters and buffers. A tied weight appears once, under its first name."""
    by_id: dict[int, StateEntry] = {}
    for owner_name, owner in named_modules(module, prefix):
        for name, parameter in owner.named_parameters(recurse=False):
            entry = StateEntry("parameter", join_names(owner_name, name), parameter)
            by_id.setdefault(id(parameter), entry)
        for name, buffer in owner.named_buffers(recurse=False):
            by_id.setdefault(id(buffer), StateEntry("buffer", join_names(owner_name, name), buffer))
    return by_id.values()


def _extra_state_entries(module: nn.Module, prefix: str) -> Iterator[StateEntry]:
    """List what modules add to their `state_dict()` through `get_extra_state`."""
    for name, owner in named_modules(module, prefix):
        if type(owner).get_extra_state is not nn.Module.get_extra_state:
            state, label = owner.get_extra_state(), join_names(name, "_extra_state")
            for inner_name, value in contents_of(state, label, by_value=True):
                yield StateEntry("value", inner_name, value)


def _optimizer_entries(
    optimizer: Optimizer, prefix: str, names_by_id: dict[int, str], replicated_only: bool
) -> Iterator[StateEntry]:
    """List an optimizer's settings and state, and those of its parameters that no module has.

    It reads the optimizer's attributes, because `state_dict()` may communicate, or raise as that of
    ZeroRedundancyOptimizer does before `consolidate_state_dict()`.
    """
    # ZeroRedundancyOptimizer keeps this rank's part of the state in an inner optimizer, `optim`.
    state = (optimizer if replicated_only else getattr(optimizer, "optim", optimizer)).state
    for number, group in enumerate(optimizer.param_groups):
        group_name = join_names(prefix, f"param_groups[{number}]")
        settings = {key: group[key] for key in group if key not in ("params", "param_names")}
        for setting_name, value in contents_of(settings, group_name):
            yield StateEntry("optimizer setting", setting_name, value)
        given_names = group.get("param_names", ())
        for index, parameter in enumerate(group["params"]):
            name = names_by_id.get(id(parameter))
            if name is None:
                name = given_names[index] if given_names else f"{group_name}.params[{index}]"
                yield StateEntry("parameter", name, parameter)
            for state_key, value in contents_of(state.get(parameter, {})):
                yield StateEntry("optimizer state", name, value, state_key)


def _other_entries(
    contents: Iterable[tuple[str, Any]], *, refuse_iterators: bool
) -> Iterator[StateEntry]:
    """List the contents that are neither modules nor optimizers."""
    for name, value in contents:
        if isinstance(value, PossibleState):
            for inner_name, inner in contents_of(value.value, name):
                yield StateEntry("attribute", inner_name, inner)
        elif isinstance(value, LoaderPosition):
            yield StateEntry("position", name, value.batches)
        elif refuse_iterators and isinstance(value, Iterator):
            yield StateEntry("value", name, Unreadable("an iterator, which reading would use up"))
        elif isinstance(value, nn.Parameter):
            yield StateEntry("parameter", name, value)
        elif not isinstance(value, nn.Module | Optimizer):
            yield StateEntry("value", name, value)


def _with_unique_labels(entries: Iterable[StateEntry]) -> list[StateEntry]:
    """Append primes to names until all labels differ, since checks look entries up by label.

    For example, both tensors in `{"a.b": x, "a": {"b": y}}` would be named `a.b`.
    """
    by_label: dict[str, StateEntry] = {}
    for entry in entries:
        while entry.label in by_label:
            entry = dataclasses.replace(entry, name=f"{entry.name}'")
        by_label[entry.label] = entry
    return list(by_label.values())


def as_patterns(ignore: str | Iterable[str]) -> tuple[str, ...]:
    """Turn one pattern, or any iterable of patterns, into a tuple."""
    return (ignore,) if isinstance(ignore, str) else tuple(ignore)


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    """Tell whether `name` matches any of the patterns, whose wildcards are `*` and `?`."""
    # Names such as "loss[1]" have brackets, which fnmatch would take for a set of characters.
    return any(fnmatchcase(name, pattern.replace("[", "[[]")) for pattern in patterns)


def without_ignored(entries: Iterable[StateEntry], ignore: str | Iterable[str]) -> list[StateEntry]:
    """Return the entries whose names match none of the patterns."""
    patterns = as_patterns(ignore)
    return [entry for entry in entries if not matches_any(entry.name, patterns)]
