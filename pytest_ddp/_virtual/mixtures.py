"""Which operations may take tensors from several devices, and the error for all others.

`tests/gpu/test_device_rules.py` has a row for each rule, and also runs on real GPUs.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from pytest_ddp._virtual.driver import CPU, name_of
from pytest_ddp._virtual.labels import Label, label_of, tensors_in

__tracebackhide__ = True

#: They copy from their other tensors, or read only the shape or the dtype of those.
_ANY_DEVICE = frozenset({
    "copy_", "_foreach_copy_", "module_load", "fill_", "set data", "new_tensor", "new_full",
    "view_as", "expand_as", "reshape_as", "resize_as_", "is_same_size", "is_set_to", "result_type",
    "_has_compatible_shallow_copy_type", "broadcast_tensors", "atleast_1d", "atleast_2d",
    "atleast_3d", "unflatten_dense_tensors", "_nested_view_from_jagged",
})  # fmt: skip
_INDEXING = frozenset({"__getitem__", "__setitem__", "index", "index_put", "index_put_"})
#: After their first tensor, they take indices or lengths on the CPU.
_CPU_INTEGERS = _INDEXING | {
    "lstm", "gru", "rnn_tanh", "rnn_relu", "_pack_padded_sequence", "_pad_packed_sequence",
    "ctc_loss", "tensor_split",
}  # fmt: skip
#: To them a tensor with no dimensions is a tensor like any other, and not a number.
_NO_SCALARS = frozenset({"stack", "hstack", "vstack", "dstack", "column_stack", "set grad"})


class Operation(NamedTuple):
    """What the rules need to know about a function of torch's."""

    #: Without the overload, as in "add_". Of an attribute, as in "get grad" and "set data".
    name: str
    #: False for a custom operator or another library's function, whose rules are not known.
    is_torchs: bool
    is_elementwise: bool
    is_factory: bool
    may_draw: bool

    @property
    def is_in_place(self) -> bool:
        is_operator = self.name.startswith("__i") and self.is_elementwise
        return is_operator or (self.name.endswith("_") and not self.name.endswith("__"))


class _Operand(NamedTuple):
    """A tensor whose device is known."""

    tensor: Tensor
    label: Label


def label_for_result(
    operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: list[Tensor]
) -> Label | None:
    """Return the label that a call's result gets, or raise if a GPU would refuse the call."""
    labels = [label_of(tensor) for tensor in tensors]
    first = labels[0]
    if operation.name in _ANY_DEVICE:
        return first
    if first is not None:
        for label in labels:
            if label is None or label.device != first.device:
                break
        else:
            return first
    known = [_Operand(*pair) for pair in zip(tensors, labels, strict=True) if pair[1]]  # type: ignore[arg-type]
    if operation.is_torchs and len({operand.label.device for operand in known}) > 1:
        known = [operand for operand in known if not _is_exempt(operation, args, kwargs, operand)]
        known = _without_sizes(operation, known)
        _require_one_device(operation, known)
    on_gpu = next((operand.label for operand in known if operand.label.device != CPU), None)
    return on_gpu or (known[0].label if known and None not in labels else None)


def _is_exempt(
    operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any], operand: _Operand
) -> bool:
    tensor, is_first = operand.tensor, bool(args) and operand.tensor is args[0]
    if tensor is kwargs.get("out") or (is_first and operation.is_in_place):
        return False
    if operation.name == "__setitem__" and tensor is args[2]:
        return tensor.dim() == 0 or not any(index.dim() for index in tensors_in(args[1:2]))
    if operand.label.device != CPU:
        return False
    if operation.name in _CPU_INTEGERS and not (is_first or tensor.is_floating_point()):
        return True
    return tensor.dim() == 0 and operation.name not in _NO_SCALARS


def _without_sizes(operation: Operation, operands: list[_Operand]) -> list[_Operand]:
    """Leave out the GPU's scalars that may stand for plain numbers, as in `rows[:3].view(n)`."""
    if operation.is_elementwise or operation.name in _NO_SCALARS:
        return operands
    return [operand for operand in operands if operand.tensor.dim()] or operands[:1]


def _require_one_device(operation: Operation, operands: list[_Operand]) -> None:
    first = operands[0] if operands else None
    other = next((o for o in operands if first and o.label.device != first.label.device), None)
    if first is None or other is None:
        return
    if operation.name in _INDEXING and not other.tensor.is_floating_point():
        problem = (
            "indices should be either on cpu or on the same device as the indexed tensor "
            f"({name_of(first.label.device)})"
        )
        refuse(problem, first.tensor, other.tensor)
    refuse_mixture(first.tensor, other.tensor)


def require_gradient_beside(output: object, gradient: object) -> None:
    """Check a gradient that a backward pass starts from. Autograd moves a scalar by itself."""
    if isinstance(output, Tensor) and isinstance(gradient, Tensor) and gradient.dim():
        own, given = label_of(output), label_of(gradient)
        if own and given and own.device != given.device:
            problem = (
                f"invalid gradient - expected device {name_of(own.device)} but got "
                f"{name_of(given.device)}"
            )
            refuse(problem, gradient, remedy="make the gradient with torch.ones_like(output)")


def refuse_mixture(one: Tensor, other: Tensor, remedy: str = "") -> NoReturn:
    devices = " and ".join(name_of(label.device) for label in map(label_of, (one, other)) if label)
    problem = (
        f"Expected all tensors to be on the same device, but found at least two devices, {devices}!"
    )
    refuse(problem, one, other, remedy=remedy)


def refuse(
    problem: str, *tensors: Tensor, remedy: str = "", kind: type[Exception] = RuntimeError
) -> NoReturn:
    """Raise torch's error, with where each tensor came from and a remedy."""
    operands = [_Operand(tensor, label) for tensor in tensors if (label := label_of(tensor))]
    lines = [
        f"The {_describe(tensor)} on {name_of(label.device)} comes from a tensor {label.origin}."
        for tensor, label in operands
        if label.origin
    ]
    raise kind("\n".join([problem, *lines, f"Remedy: {remedy or _remedy_for(operands)}."]))


def _describe(tensor: Tensor) -> str:
    shape = "nested" if tensor.is_nested else ", ".join(map(str, tensor.shape))
    return f"{str(tensor.dtype).removeprefix('torch.')}[{shape}]"


def _remedy_for(operands: list[_Operand]) -> str:
    on_gpus = [operand.label for operand in operands if operand.label.device != CPU]
    if len(on_gpus) < len(operands):
        return (
            "move the tensor from the CPU with .to(device), or make it there with device=. One "
            "that a module keeps must be a parameter or a buffer, or module.to() leaves it behind"
        )
    if any(label.origin.startswith("loaded") for label in on_gpus):
        return (
            "pass map_location to torch.load, which returns a tensor to the GPU that saved it. So "
            "do the object collectives: give those CPU tensors"
        )
    return "call torch.cuda.set_device(local_rank) first, and put every tensor on that GPU"
