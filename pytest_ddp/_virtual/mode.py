"""The mode through which each of the user's calls of torch passes, and what it does with most.

A rule takes the place of a call, and runs in the real world. `RULES` has the special ones by name.
"""

import functools
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pytest_ddp._compat.torch import modes
from pytest_ddp._virtual import autocast, driver, generators, labels, mixtures
from pytest_ddp._virtual.driver import CPU
from pytest_ddp._virtual.labels import Label, attach, label_of, new_label, tensors_in
from pytest_ddp._virtual.mixtures import Operation

__tracebackhide__ = True

Function = Callable[..., Any]
Rule = Callable[[Function, tuple[Any, ...], dict[str, Any]], Any]
RULES: dict[str, Rule] = {}

#: They return no new tensor, and are called too often to be looked into.
_PLAIN = frozenset({
    "size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "is_complex", "item",
    "tolist", "__len__", "__hash__", "untyped_storage", "data_ptr", "element_size", "backward",
    "_set_grad_enabled", "requires_grad_", "__reduce_ex__",
})  # fmt: skip
#: Given a tensor and no device, they leave it where it is.
_FROM_TENSORS = ("tensor", "as_tensor", "asarray", "sparse_")
#: A bad index stops one of their kernels, and raises no IndexError.
_LOOK_UP_ROWS = ("embedding", "cross_entropy", "nll_loss", "index_select", "gather", "take")
_NO_CPU_KERNEL = re.compile(
    r"Could not run '(\S+)' with arguments from the 'CPU'|(\S+ not implemented for '(Half|BFloat))"
    r"|Unsupported dtype Half"
)


class _Mode(TorchFunctionMode):
    """It stays on in every thread, for the life of the process."""

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if types and modes.has_own_torch_function(types):
            return NotImplemented  # The subclass runs first, in the virtual world, and comes back.
        return _rule_for(func)(func, args, kwargs or {})


MODE = _Mode()


def virtual_world() -> AbstractContextManager[None]:
    """Run a block as the user's code is run, from inside a rule or in a thread of torch's."""
    return modes.with_mode_on(MODE)


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


@functools.lru_cache(maxsize=8192)
def _rule_for(func: Function) -> Rule:
    name, module = modes.name_and_module(func)
    is_torchs = module.partition(".")[0] in ("torch", "aten")
    if special := RULES.get(name if is_torchs else module):
        return special
    # The tensors of torch.distributed's functions are judged by the group that they reach.
    is_collective = module == "torch.distributed.distributed_c10d"
    if is_collective or (is_torchs and (name in _PLAIN or name.startswith("get "))):
        return _unchanged
    each = _compute_each if name.startswith("_foreach_") else _compute
    return functools.partial(each, operation_of(func))


@functools.lru_cache(maxsize=8192)
def operation_of(func: Function) -> Operation:
    name, module = modes.name_and_module(func)
    is_torchs = module.partition(".")[0] in ("torch", "aten") and "distributed" not in module
    tags = modes.tags_of(name)
    return Operation(
        name,
        is_torchs,
        is_elementwise=torch.Tag.pointwise in tags,
        is_factory=modes.is_factory(func),
        may_draw=torch.Tag.nondeterministic_seeded in tags or generators.is_composite_draw(name),
    )


def _unchanged(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def compute(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The rule for an ordinary operation: its result is where its tensors are."""
    return _compute(operation_of(func), func, args, kwargs)


def _compute(
    operation: Operation, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if operation.is_factory or "device" in kwargs or "pin_memory" in kwargs:
        return _create(operation, func, args, dict(kwargs))
    label = None
    if not operation.is_torchs:
        args, label = _without_gpu_arguments(args)
    if tensors := tensors_in((*args, *kwargs.values()) if kwargs else args):
        label = label or mixtures.label_for_result(operation, args, kwargs, tensors)
    result = _run(operation, label.device if label else None, func, args, kwargs)
    if label is None and not tensors and isinstance(result, Tensor):
        label = new_label(CPU, "made")
    attach(result, label)
    return result


def _compute_each(
    operation: Operation, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """In the lists of a `_foreach_` operation, each position may be on a device of its own."""
    lists = [arg for arg in args if isinstance(arg, list | tuple) and tensors_in(arg[:1])]
    if len(lists) == 1 or len(set(map(len, lists))) != 1:
        found = [label_of(tensor) for tensor in lists[0]] if lists else []
    else:
        rows = zip(*lists, strict=True)
        found = [mixtures.label_for_result(operation, row, {}, list(row)) for row in rows]
    result = func(*args, **kwargs)
    if not operation.is_in_place:
        for part, label in zip(result, found, strict=False):
            attach(part, label)
    return result


def _without_gpu_arguments(args: tuple[Any, ...]) -> tuple[tuple[Any, ...], Label | None]:
    """A custom operator may take a device by position. Its body runs in the real world."""
    for position, arg in enumerate(args):
        if isinstance(arg, torch.device) and (index := labels.index_of(arg)) not in (None, CPU):
            real = (*args[:position], torch.device("cpu"), *args[position + 1 :])
            return real, new_label(index or 0, "made")
    return args, None


def _create(
    operation: Operation, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Carry out a factory, or any other call that may be given a device."""
    is_pinned, device = kwargs.pop("pin_memory", False), kwargs.get("device")
    if device is None and operation.is_factory:
        device = modes.default_device()
    if device is None and (first := _source_of(operation, args, kwargs)) is not None:
        device = labels.device_of(first)
    index = CPU if device is None else labels.index_of(device)
    if index is None:
        return func(*args, **kwargs)
    label = None if labels.is_guess(device) else new_label(index, "made")
    if device is not None:
        kwargs["device"] = torch.device("cpu")
    result = _run(operation, label.device if label else None, func, args, kwargs)
    if isinstance(result, Tensor) and label is not None:
        old = label_of(result)
        # Its memory may be a tensor's on another device, or a NumPy array's.
        if old.device != index if old else index != CPU and operation.name.startswith("as"):
            result = result.clone()
    attach(result, label)
    return pinned(result) if is_pinned else result


def _source_of(
    operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor | None:
    """Return the tensor whose device a new one takes, as in `zeros_like` and `as_tensor`."""
    if operation.is_factory and not operation.name.startswith(_FROM_TENSORS):
        return kwargs.get("out")
    given = (*args, *kwargs.values())
    return next((value for value in given if isinstance(value, Tensor)), None)


def pinned(tensor: Tensor) -> Tensor:
    if (label := label_of(tensor)) is not None and label.device != CPU:
        problem = "cannot pin a CUDA tensor: only dense CPU tensors can be pinned"
        mixtures.refuse(problem, tensor, remedy="keep the data set on the CPU, or do not pin it")
    vars(tensor.untyped_storage())["ddp_is_pinned"] = True
    return tensor


def _run(
    operation: Operation,
    device: int | None,
    func: Function,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Call the function as it would run on this device, which is None if that is not known."""
    if operation.may_draw:
        func = functools.partial(generators.draw, device, func)
    if device is None or device == CPU:
        return func(*args, **kwargs)
    if driver.process.is_bad_fork:
        raise RuntimeError(driver.FORKED)
    try:
        if modes.is_any_autocast_on():
            with autocast.as_on_a_gpu():
                return func(*args, **kwargs)
        return func(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        if on_a_gpu := _as_a_gpu_would_fail(operation, args, str(error)):
            raise on_a_gpu from None
        raise


def _as_a_gpu_would_fail(operation: Operation, args: Any, text: str) -> Exception | None:
    if found := _NO_CPU_KERNEL.search(text):
        return driver.NotImitated(f"an operator with no kernel for the CPU ({found[1] or text})")
    if "can't allocate memory" in text:
        return torch.cuda.OutOfMemoryError(f"CUDA out of memory: {text}")
    by_tensor = operation.name == "__getitem__" and any(t.dim() for t in tensors_in(args[1:]))
    is_bad_index = re.search(r"(?i)(index|target) (-?\d+ is )?out of (bounds|range)", text)
    if is_bad_index and (by_tensor or operation.name in _LOOK_UP_ROWS):
        return driver.CudaError(f"CUDA error: device-side assert triggered: {text}")
    return None
