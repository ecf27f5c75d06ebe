"""Private parts of modules, autograd and optimizers, for following a model's training."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from sys import _getframe
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.jit._builtins import _get_builtin_table
from torch.nn.modules import module as modules

from pytest_ddp._compat.torch import files
from pytest_ddp._compat.torch.operators import hide_from_compiler, skip_own_frame


@hide_from_compiler
def _call(function: Callable[..., None], *args: Any) -> None:
    __tracebackhide__ = True
    function(*args)


@contextmanager
def around_each_module(
    before: Callable[[nn.Module, tuple[Any, ...]], None],
    after: Callable[[nn.Module, tuple[Any, ...], Any], None],
) -> Iterator[None]:
    """Call these around each module's call, except in compiled code. `after` may get no output."""

    def begin(module: nn.Module, args: tuple[Any, ...]) -> None:
        if not torch.compiler.is_compiling():
            _call(before, module, args)

    def end(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if not torch.compiler.is_compiling():
            _call(after, module, args, output)

    with ExitStack() as stack:
        stack.enter_context(modules.register_module_forward_pre_hook(begin))
        stack.enter_context(modules.register_module_forward_hook(end, always_call=True))
        # Otherwise a compiled module warns that such hooks see it twice, which these allow for.
        quiet = mock.patch.object(modules, "_has_any_global_hook", _has_no_hook, create=True)
        stack.enter_context(quiet)
        yield


def _has_no_hook() -> bool:
    return False


def keyword_arguments() -> dict[str, Any]:
    """In a hook on every module, return the call's keyword arguments, which it is not given."""
    frame: Any = _getframe()
    while frame is not None and frame.f_code.co_filename != files.MODULE:
        frame = frame.f_back
    return dict(frame.f_locals.get("kwargs", {})) if frame else {}


def on_backward_through(tensor: Tensor, notify: Callable[[], None]) -> None:
    """Call `notify` when a backward pass reaches this result."""

    @hide_from_compiler
    def hook(gradients: Any) -> None:
        notify()

    # A view that is changed in place loses its node, and the tensor that it is a view of does not.
    for result in (tensor, tensor._base):
        if result is not None and result.grad_fn is not None:
            result.grad_fn.register_prehook(hook)


@contextmanager
def around_each_backward(
    before: Callable[[Any], None], after: Callable[[], None]
) -> Iterator[None]:
    """Call these around each outermost backward pass. `before` is given the loss."""
    backward = torch.autograd.backward

    @functools.wraps(backward)
    @skip_own_frame
    def wrapper(tensors: Any, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        if torch.compiler.is_compiling() or is_in_backward():
            backward(tensors, *args, **kwargs)
        else:
            _call(before, tensors)
            backward(tensors, *args, **kwargs)
            _call(after)

    builtin = _scripted_as(wrapper, "aten::backward")
    with builtin, mock.patch.object(torch.autograd, "backward", wrapper):
        yield


@contextmanager
def _scripted_as(wrapper: object, operator: str | None) -> Iterator[None]:
    """Let TorchScript, which knows its builtins by their ids, take a wrapper for this operator."""
    builtins = _get_builtin_table()  # `patch.dict` would copy its thousands of entries.
    if operator is not None:
        builtins[id(wrapper)] = operator
    try:
        yield
    finally:
        builtins.pop(id(wrapper), None)


def before_each(
    owner: object, name: str, notify: Callable[..., None]
) -> AbstractContextManager[object]:
    """Within the block, give `notify` the positional arguments of each call of a function."""
    original = getattr(owner, name)

    @functools.wraps(original)
    @skip_own_frame
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not torch.compiler.is_compiling():
            _call(notify, *args)
        return original(*args, **kwargs)

    return mock.patch.object(owner, name, wrapper)


@contextmanager
def standing_in(owner: object, name: str, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Within the block, pass calls of one of torch's functions to `stand_in`, after the function.

    TorchScript goes on compiling the original.
    """
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return stand_in(original, *args, **kwargs)

    builtin = _scripted_as(wrapper, _get_builtin_table().get(id(original)))
    with builtin, mock.patch.object(owner, name, wrapper):
        yield


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def has_values(tensor: Tensor) -> bool:
    """Say whether a tensor's values can be read, as they cannot while code is being traced."""
    if (
        tensor.is_meta
        or tensor.is_nested
        or type(tensor).__name__.startswith(("Fake", "Functional"))
    ):
        return False
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch.jit.is_tracing():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def bypassing_modes(*values: object) -> AbstractContextManager[object]:
    """Keep a block that only reads these tensors from any `TorchFunctionMode`, for speed.

    Virtual GPUs have such a mode. A subclass of `Tensor` may need its own hook, and keeps it.
    """
    are_plain = all(type(value) in (Tensor, nn.Parameter) for value in values)
    return torch._C.DisableTorchFunction() if are_plain else nullcontext()


def creates_optimizer_state(frame: FrameType) -> bool:
    """Say whether this is the function in which `get_state_dict` steps an optimizer."""
    return frame.f_code.co_name == "_init_optim_state"


def leaves_gradients_alone(optimizer: torch.optim.Optimizer) -> bool:
    """Say whether the gradients are final as a step begins. Another's step may yet reduce them."""
    is_torchs = type(optimizer).__module__.startswith("torch.")
    return is_torchs and not getattr(optimizer, "_optimizer_step_pre_hooks", None)


def communication_dtypes(module: Any) -> list[torch.dtype]:
    """Return the dtypes to which FSDP, or a hook of DDP's, casts this module's gradients."""
    if hasattr(module, "_get_fsdp_state"):
        policy = module._get_fsdp_state()._mp_policy
        return [dtype for dtype in (policy.param_dtype, policy.reduce_dtype) if dtype is not None]
    if (policy := vars(module).get("mixed_precision")) and hasattr(policy, "reduce_dtype"):
        return [dtype for dtype in (policy.param_dtype, policy.reduce_dtype) if dtype is not None]
    hooks = [getattr(hook, "func", hook) for hook, _ in vars(module).get("_comm_hooks", ())]
    names = " ".join(getattr(hook, "__name__", "") for hook in hooks)
    return [torch.float16] * ("fp16" in names) + [torch.bfloat16] * ("bf16" in names)
