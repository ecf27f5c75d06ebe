"""Finding the floating-point dtypes that some code computes in, by intercepting its operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def dtypes_used(action: Callable[[], object]) -> set[torch.dtype]:
    """Run `action`, and return the floating-point dtypes of all its operators' results.

    That includes the casts of autocast, FSDP's mixed precision and DDP's communication hooks.
    TF32 counts as float16, which has as many bits of mantissa.
    """
    recorder = _DtypeRecorder()
    # Compiled code runs eagerly, since a fused kernel would not show its operators.
    with torch.compiler.set_stance("force_eager"), recorder:
        action()
    return recorder.dtypes


class _DtypeRecorder(TorchDispatchMode):
    """A dispatch mode that runs each operator unchanged, and records the dtypes of its results."""

    #: Without this, torch refuses to run operators such as `torch.cond` under the mode.
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for output in tree_leaves(result):
            if isinstance(output, torch.Tensor) and output.is_floating_point() and output.numel():
                tf32 = output.dtype == torch.float32 and output.is_cuda and _allows_tf32(str(func))
                self.dtypes.add(torch.float16 if tf32 else output.dtype)
        return result


def _allows_tf32(operator: str) -> bool:
    """Tell whether torch's settings let this CUDA operator compute float32 values in TF32."""
    backends: Any = torch.backends
    if "convolution" in operator:
        return bool(backends.cudnn.conv.fp32_precision == "tf32")
    if "cudnn_rnn" in operator:
        return bool(backends.cudnn.rnn.fp32_precision == "tf32")
    return "mm." in operator and backends.cuda.matmul.fp32_precision == "tf32"
