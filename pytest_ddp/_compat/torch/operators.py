"""What each of torch's `c10d` operators gives to, and takes from, the other ranks."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, strided

from pytest_ddp._compat.torch import reduce_ops

#: Per member, the dtype and shape of each tensor: plain tuples, which are quick to make and hash.
Side = tuple[tuple[tuple[Any, tuple[int, ...]], ...], ...]
Arguments = dict[str, Any]
Traffic = Callable[[Arguments, int], tuple[Side, Side]]


class Request(NamedTuple):
    """The arguments of a call on which the ranks must agree."""

    #: The operator's public name.
    kind: str
    gives: Side = ()
    takes: Side = ()
    reduce_op: str = ""
    #: The root, the source or the destination, as a global rank.
    peer: int | None = None


def read(operator: str, arguments: Arguments, members: tuple[int, ...]) -> Request | None:
    """Describe a call in a group of these ranks. Return None if torch will refuse its peer."""
    kind, traffic = OPERATORS[operator]
    peer = arguments.get("root_rank", arguments.get("dst", arguments.get("src")))
    if peer is not None and not 0 <= peer < len(members):
        return None
    boxed = arguments.get("reduce_op")
    return Request(
        kind,
        *traffic(arguments, len(members)),
        "" if boxed is None else reduce_ops.name_of(boxed),
        None if peer is None else members[peer],
    )


def timeout(arguments: Arguments) -> float | None:
    """Return the seconds of a timeout that was given to this one call."""
    milliseconds = arguments.get("timeout", -1)
    return milliseconds / 1000 if milliseconds > 0 else None


def dense_tensors(argument: Any) -> list[Tensor]:
    """Return an argument's tensors but the sparse ones. A call writes to its first argument."""
    return [tensor for tensor in _tensors_in(argument) if _is_dense(tensor)]


def has_grad_fn(arguments: Arguments) -> bool:
    given = _tensors_in(list(arguments.values()))
    return any(isinstance(value, Tensor) and value.grad_fn is not None for value in given)


def device_type(arguments: Arguments) -> str:
    """Return the type of device that the call's tensors are on, which chooses the backend."""
    for value in arguments.values():
        while type(value) is list and value:
            value = value[0]
        if isinstance(value, Tensor):
            return "cpu" if value.is_cpu else value.device.type
    return "cpu"


def _tensors_in(value: Any) -> list[Tensor]:
    return [t for part in value for t in _tensors_in(part)] if type(value) is list else [value]


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is strided


def _shape(tensor: Tensor) -> tuple[Any, tuple[int, ...]]:
    dtype = tensor.dtype if tensor.layout is strided else f"sparse {tensor.dtype}"
    return dtype, tensor.shape


def _whole(tensors: Iterable[Tensor]) -> Side:
    """Every member gets, or gives, all of these tensors."""
    return (tuple(map(_shape, tensors)),)


def _each(tensors: Iterable[Tensor]) -> Side:
    """There is one of these tensors for each member."""
    return tuple((_shape(tensor),) for tensor in tensors)


def _each_of_first(lists: Sequence[Sequence[Tensor]]) -> Side:
    return _each(lists[0]) if lists else ()


def _shares(tensors: Iterable[Tensor], size: int) -> Side:
    """Each of `size` members has an equal part of every tensor."""
    return (tuple((tensor.dtype, (tensor.numel() // size,)) for tensor in tensors),)


def _splits(tensor: Tensor, splits: Sequence[int], size: int) -> Side:
    """Each member has its number of rows; with no numbers, an equal part."""
    row = math.prod(tensor.shape[1:])
    return tuple(((tensor.dtype, (rows * row,)),) for rows in splits) or _shares([tensor], size)


def _in_place(a: Arguments, size: int) -> tuple[Side, Side]:
    side = _whole(a["tensors"])
    return side, side


def _nothing(a: Arguments, size: int) -> tuple[Side, Side]:
    return (), ()


def _incoming(a: Arguments, size: int) -> tuple[Side, Side]:
    return (), _whole(a["tensors"])


def _gather(a: Arguments, size: int) -> tuple[Side, Side]:
    return _whole(a["input_tensors"][:1]), _each_of_first(a["output_tensors"])


def _scatter(a: Arguments, size: int) -> tuple[Side, Side]:
    return _each_of_first(a["input_tensors"]), _whole(a["output_tensors"][:1])


#: The operator's public name, and its traffic in a group of `n` ranks.
OPERATORS: dict[str, tuple[str, Traffic]] = {
    "allreduce_": ("all_reduce", _in_place),
    "allreduce_coalesced_": ("all_reduce_coalesced", _in_place),
    "broadcast_": ("broadcast", _in_place),
    "reduce_": ("reduce", _in_place),
    "barrier": ("barrier", _nothing),
    "monitored_barrier_": ("monitored_barrier", _nothing),
    "send": ("send", lambda a, n: (_whole(a["tensors"]), ())),
    "recv_": ("recv", _incoming),
    "recv_any_source_": ("recv", _incoming),
    "gather_": ("gather", _gather),
    "allgather_": ("all_gather", _gather),
    "scatter_": ("scatter", _scatter),
    "reduce_scatter_": ("reduce_scatter", _scatter),
    "_allgather_base_": (
        "all_gather",
        lambda a, n: (_whole([a["input_tensor"]]), _shares([a["output_tensor"]], n)),
    ),
    "_reduce_scatter_base_": (
        "reduce_scatter",
        lambda a, n: (_shares([a["input_tensor"]], n), _whole([a["output_tensor"]])),
    ),
    "allgather_coalesced_": (
        "all_gather_coalesced",
        lambda a, n: (_whole(a["input_list"]), _whole(a["input_list"])),
    ),
    "allgather_into_tensor_coalesced_": (
        "all_gather",
        lambda a, n: (_whole(a["inputs"]), _shares(a["outputs"], n)),
    ),
    "reduce_scatter_tensor_coalesced_": (
        "reduce_scatter",
        lambda a, n: (_shares(a["inputs"], n), _whole(a["outputs"])),
    ),
    "alltoall_": (
        "all_to_all",
        lambda a, n: (_each(a["input_tensors"]), _each(a["output_tensors"])),
    ),
    "alltoall_base_": (
        "all_to_all_single",
        lambda a, n: (
            _splits(a["input"], a["input_split_sizes"], n),
            _splits(a["output"], a["output_split_sizes"], n),
        ),
    ),
}
