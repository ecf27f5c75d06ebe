"""The rules for common operators whose kernels for CUDA and for the CPU take different inputs."""

from typing import Any

import torch
from torch import Tensor

from pytest_ddp._virtual.driver import CPU
from pytest_ddp._virtual.labels import attach, label_of
from pytest_ddp._virtual.mode import Function, compute, rule

__tracebackhide__ = True

_INTEGERS = {
    torch.int64: "Long", torch.int32: "Int", torch.int16: "Short", torch.int8: "Char",
    torch.uint8: "Byte",
}  # fmt: skip


def _is_on_gpu(tensor: Tensor) -> bool:
    return (label := label_of(tensor)) is not None and label.device != CPU


@rule("matmul", "__matmul__", "mm", "bmm", "mv", "dot", "addmm", "baddbmm")
def _product(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = compute(func, args, kwargs)
    kind = _INTEGERS.get(result.dtype) if isinstance(result, Tensor) else None
    if kind and _is_on_gpu(result) and all(a.numel() for a in args if isinstance(a, Tensor)):
        raise NotImplementedError(
            f"A matrix product on CUDA is not implemented for '{kind}'\n"
            "Remedy: convert both tensors with .float() or .double()."
        )
    return result


@rule("histc")
def _histc(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Only CUDA counts integers, as a mixture of experts does to route its tokens."""
    if not (args and args[0].dtype in _INTEGERS and _is_on_gpu(args[0])) or "out" in kwargs:
        return compute(func, args, kwargs)
    counts = func(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
    attach(counts, label_of(args[0]))
    return counts


@rule("lstm", "gru", "rnn_tanh", "rnn_relu")
def _recurrent(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """In evaluation mode, cuDNN keeps nothing for a backward pass."""
    results = compute(func, args, kwargs)
    flags = [arg for arg in args if isinstance(arg, bool)]  # has_biases, train, and so on.
    # Not each release gives bfloat16 to cuDNN.
    is_cudnns = torch.backends.cudnn.enabled and results[0].dtype != torch.bfloat16
    if flags[1:2] == [False] and is_cudnns and _is_on_gpu(results[0]):
        for result in results:
            if result.requires_grad:
                result.register_hook(_refuse_backward)
    return results


def _refuse_backward(gradient: Tensor) -> None:
    raise RuntimeError(
        "cudnn RNN backward can only be called in training mode\nRemedy: call .train() on the "
        "recurrent layer before its forward pass, or set torch.backends.cudnn.enabled = False."
    )
