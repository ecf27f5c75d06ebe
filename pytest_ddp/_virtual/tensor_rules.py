"""The rules for the calls that move a tensor, or that ask where it is."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytest_ddp._compat.torch import modes
from pytest_ddp._virtual import driver, labels, mixtures
from pytest_ddp._virtual.driver import CPU
from pytest_ddp._virtual.labels import Label, attach, device_of, label_of, new_label
from pytest_ddp._virtual.mode import Function, compute, pinned, rule

__tracebackhide__ = True

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_CPU = torch.device("cpu")


@rule("get device")
def _device(func: Function, args: Args, kwargs: Kwargs) -> torch.device:
    return device_of(args[0])


@rule("get is_cuda")
def _is_cuda(func: Function, args: Args, kwargs: Kwargs) -> bool:
    return device_of(args[0]).type == "cuda"


@rule("get is_cpu")
def _is_cpu(func: Function, args: Args, kwargs: Kwargs) -> bool:
    return device_of(args[0]).type == "cpu"


@rule("get_device")
def _get_device(func: Function, args: Args, kwargs: Kwargs) -> int:
    return device.index if (device := device_of(args[0])).type == "cuda" else CPU


@rule("device", "_parse_to")
def _parse_device(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """A bare index means a GPU, in `torch.device(1)` and in `module.to(1)`."""
    if args and isinstance(args[0], Tensor):
        return device_of(args[0]), *func(*args, **kwargs)[1:]
    if args and isinstance(args[0], int):
        args = torch.device("cuda", args[0]), *args[1:]
    if isinstance(kwargs.get("device"), int):
        kwargs = kwargs | {"device": torch.device("cuda", kwargs["device"])}
    given = args[0] if args else kwargs.get("device")
    result = func(*args, **kwargs)
    if not labels.is_guess(given):
        return result
    return (given, *result[1:]) if isinstance(result, tuple) else given


@rule("to")
def _to(func: Function, args: Args, kwargs: Kwargs) -> Any:
    tensor, *rest = args
    options = dict(kwargs)
    if rest and not isinstance(rest[0], torch.dtype):
        device = rest.pop(0)
    else:
        device = options.pop("tensor", options.pop("device", None))
    if isinstance(device, Tensor):
        rest, device = [device.dtype, *rest], device_of(device)
    if device is None:
        return compute(func, args, kwargs)
    return move(tensor, device, lambda real: func(tensor, real, *rest, **options))


@rule("cuda")
def _cuda(func: Function, args: Args, kwargs: Kwargs) -> Any:
    device = args[1] if args[1:] else kwargs.get("device")
    if isinstance(device, str | torch.device) and torch.device(device).type != "cuda":
        raise RuntimeError("Invalid device, must be cuda device")
    layout = kwargs.get("memory_format", torch.preserve_format)
    convert = functools.partial(args[0].to, memory_format=layout)
    return move(args[0], "cuda" if device is None or device == CPU else device, convert)


@rule("cpu")
def _cpu(func: Function, args: Args, kwargs: Kwargs) -> Any:
    return move(args[0], _CPU, lambda real: func(*args, **kwargs))


@rule("type_as")
def _type_as(func: Function, args: Args, kwargs: Kwargs) -> Any:
    other = args[1] if args[1:] else kwargs["other"]
    return move(args[0], device_of(other), lambda real: func(*args, **kwargs))


@rule("type")
def _type(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Read or set a type with a device in its name, such as "torch.cuda.FloatTensor"."""
    tensor, wanted = args[0], args[1] if args[1:] else kwargs.get("dtype")
    device = device_of(tensor)
    if wanted is None:
        return func(tensor).replace("torch.", "torch.cuda." if device.type == "cuda" else "torch.")
    if isinstance(wanted, torch.dtype) or wanted is Tensor:
        return compute(func, args, kwargs)
    name = wanted if isinstance(wanted, str) else f"{wanted.__module__}.{wanted.__qualname__}"
    target: Any = _CPU if ".cuda" not in name else device if device.type == "cuda" else "cuda"
    return move(tensor, target, lambda real: func(tensor, name.replace(".cuda", "")))


def move(tensor: Tensor, device: Any, convert: Callable[[Any], Tensor]) -> Tensor:
    """Put a tensor on a device. `convert` makes all other changes, given the real device."""
    index, old = labels.index_of(device), label_of(tensor)
    if index is None:
        return convert(device)
    result = convert(_CPU)
    if index == (old.device if old else driver.thread.likely_device):
        if old is not None or index != CPU:
            attach(result, old or (None if labels.is_guess(device) else new_label(index, "moved")))
        return result
    if driver.process.is_bad_fork:
        raise RuntimeError(driver.FORKED)
    if result is tensor:  # Or else the two would share one storage, and so one label.
        result = Tensor.to(tensor, _CPU, copy=True)
    if not labels.is_guess(device):
        attach(result, new_label(index, "moved there"))
    if result.grad_fn is not None:
        result.grad_fn.register_hook(functools.partial(_move_gradient_back, old))
    return result


def _move_gradient_back(label: Label | None, gradients: Any, _: object) -> Any:
    with modes.real_world():
        copies = tuple(None if grad is None else grad.clone() for grad in gradients)
        attach(copies, label)
    return copies


@rule("pin_memory")
def _pin_memory(func: Function, args: Args, kwargs: Kwargs) -> Tensor:
    torch.cuda.init()
    attach(copy := args[0].clone(), label_of(args[0]))
    return args[0] if _is_pinned(func, args, kwargs) else pinned(copy)


@rule("is_pinned")
def _is_pinned(func: Function, args: Args, kwargs: Kwargs) -> bool:
    return hasattr(modes.storage_of(args[0]), "ddp_is_pinned")


@rule("numpy", "__array__")
def _numpy(func: Function, args: Args, kwargs: Kwargs) -> Any:
    if (label := label_of(args[0])) is None or label.device == CPU:
        return func(*args, **kwargs)
    if kwargs.get("force"):
        return func(*args, **kwargs).copy()
    problem = (
        f"can't convert {driver.name_of(label.device)} device type tensor to numpy. Use "
        "Tensor.cpu() to copy the tensor to host memory first."
    )
    mixtures.refuse(problem, args[0], remedy="call .cpu().numpy()", kind=TypeError)


@rule("__repr__", "__format__")
def _repr(func: Function, args: Args, kwargs: Kwargs) -> Any:
    text, label = func(*args, **kwargs), label_of(args[0])
    if label is None or label.device == CPU:
        return text
    end = r"(?=,\s+(dtype|grad_fn|requires_grad|size)=|\)$)"
    return re.sub(end, f", device='{driver.name_of(label.device)}'", text, count=1)


@rule("get grad", "get _grad")
def _grad(func: Function, args: Args, kwargs: Kwargs) -> Any:
    gradient = func(*args)
    if gradient is not None:
        attach(gradient, label_of(args[0]))
    return gradient


@rule("grad")
def _autograd_grad(func: Function, args: Args, kwargs: Kwargs) -> Any:
    gradients = func(*args, **kwargs)
    for gradient, source in zip(gradients, args[1], strict=False):
        attach(gradient, label_of(source) if isinstance(source, Tensor) else None)
    return gradients


@rule("register_hook")
def _register_hook(func: Function, args: Args, kwargs: Kwargs) -> Any:
    if args[0].is_leaf:  # A parameter may yet move to another device.
        return func(*args, **kwargs)
    hook, label = args[1] if args[1:] else kwargs["hook"], label_of(args[0])

    @functools.wraps(hook)
    def labelling_hook(gradient: Tensor | None) -> Any:
        with modes.real_world():
            attach(gradient, label)
        return hook(gradient)

    return func(args[0], labelling_hook)


@rule("record_stream")
def _record_stream(func: Function, args: Args, kwargs: Kwargs) -> None:
    """Virtual streams finish their work at once, so no memory has to be kept for them."""


@rule("_pack_padded_sequence", "_pad_packed_sequence")
def _packing(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """The lengths of packed sequences are on the CPU, as argument and as result."""
    if (label := label_of(args[1])) is not None and label.device != CPU:
        problem = "'lengths' argument should be a 1D CPU int64 tensor, but got a CUDA tensor"
        mixtures.refuse(problem, args[1], remedy="pass lengths.cpu()")
    data, lengths = func(*args, **kwargs)
    attach(data, label_of(args[0]))
    attach(lengths, new_label(CPU, "made"))
    return data, lengths


@rule("scaled_dot_product_attention")
def _attention(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Code may have turned off all but a GPU's fused kernels. The plain one stands in for those."""
    was_on = torch.backends.cuda.math_sdp_enabled()
    torch.backends.cuda.enable_math_sdp(True)
    try:
        return compute(func, args, kwargs)
    finally:
        torch.backends.cuda.enable_math_sdp(was_on)


def group_by_device(group: Function, lists: list[list[Any]], with_indices: bool = False) -> Any:
    """Take the place of the native function by which optimizers sort their tensors into groups."""
    by_device: dict[torch.device, list[int]] = {}
    with modes.real_world():
        for position, first in enumerate(lists[0]):
            by_device.setdefault(device_of(first), []).append(position)
            for own in lists[1:]:
                if own and own[position] is not None:
                    _require_same_device(first, own[position])
        grouped = {}
        for device, positions in by_device.items():
            chosen = [[own[position] for position in positions] if own else [] for own in lists]
            for (_, dtype), (tensors, indices) in group(chosen, with_indices).items():
                grouped[device, dtype] = tensors, [positions[index] for index in indices]
    return grouped


def _require_same_device(parameter: Tensor, state: Tensor) -> None:
    own, other = label_of(parameter), label_of(state)
    if own and other and own.device != other.device and (state.dim() or other.device != CPU):
        remedy = "move the model before its optimizer's first step, and before its state is loaded"
        mixtures.refuse_mixture(parameter, state, remedy)
