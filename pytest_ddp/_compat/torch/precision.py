"""Finding the least precise dtype on the way to each gradient, by intercepting operators.

Each operator passes the precision of its inputs on to what it writes. That is tracked for ranges of
memory rather than for tensors, since DDP and FSDP keep many gradients in one buffer.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

#: The operators by which code clips gradients, once they are computed.
_RESCALING = {"mul_", "div_", "clamp_", "_foreach_mul_", "_foreach_div_", "_foreach_clamp_max_"}
_COLLECTIVES = ("c10d", "_c10d_functional")

#: Some bytes of a storage: the storage, the first byte, and the one after the last.
_Span = tuple[StorageWeakRef, int, int]


class PrecisionTrace(TorchDispatchMode):
    """A dispatch mode that runs each operator unchanged, and notes what it may have rounded.

    It sees the casts of autocast, of FSDP's mixed precision and of DDP's communication hooks. TF32
    counts as float16, which has as many bits of mantissa.
    """

    #: Without this, torch refuses to run operators such as `torch.cond` under the mode.
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._marks: dict[StorageWeakRef, dict[tuple[int, int], set[torch.dtype]]] = {}
        self._rescaled: set[StorageWeakRef] = set()
        #: The dtypes of results whose memory cannot be followed, which may have gone anywhere.
        self._untraced: set[torch.dtype] = set()
        #: The dtypes that collectives carried during a backward pass. A communication hook copies
        #: the result back in another thread, which this mode does not see.
        self.communicated: set[torch.dtype] = set()

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Trace the block. Compiled code runs eagerly, since a fused kernel shows no operators."""
        with torch.compiler.set_stance("force_eager"), self:
            yield

    def dtypes_behind(self, tensor: Tensor) -> set[torch.dtype]:
        """Return the floating-point dtypes of all results that went into this tensor."""
        return self._untraced | self._dtypes_in([tensor])

    def was_rescaled(self, tensor: Tensor) -> bool:
        """Say whether the tensor was multiplied or clamped in place, outside a backward pass."""
        span = _span(tensor)
        return span is not None and span[0] in self._rescaled

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if getattr(func, "is_view", False):
            return result
        name = func.__name__.partition(".")[0]
        inputs, changed = _tensors_in((args, kwargs)), _changed_in_place(func, args, kwargs)
        # What is changed in place keeps its own marks, each on its own range.
        sources = [tensor for tensor in inputs if not any(tensor is other for other in changed)]
        takes_values = not (name.endswith("_like") or name.startswith(("new_", "empty")))
        inherited = self._dtypes_in(sources) if takes_values else set()
        for output in [*changed, *_tensors_in(result)]:
            self._mark(output, inherited | _own_dtypes(output, str(func)))
        in_backward = torch._C._current_graph_task_id() != -1
        if in_backward and getattr(func, "namespace", "") in _COLLECTIVES:
            self.communicated |= {tensor.dtype for tensor in inputs if tensor.is_floating_point()}
        if not in_backward and name in _RESCALING:
            self._rescaled |= {span[0] for span in map(_span, changed) if span}
        return result

    def _mark(self, tensor: Tensor, dtypes: set[torch.dtype]) -> None:
        if (span := _span(tensor)) is None:
            self._untraced |= dtypes
        elif dtypes:
            self._marks.setdefault(span[0], {}).setdefault(span[1:], set()).update(dtypes)

    def _dtypes_in(self, tensors: Iterable[Tensor]) -> set[torch.dtype]:
        found: set[torch.dtype] = set()
        for storage, start, stop in filter(None, map(_span, tensors)):
            for (first, last), dtypes in self._marks.get(storage, {}).items():
                if first < stop and start < last:
                    found |= dtypes
        return found


def _tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _changed_in_place(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    if getattr(func, "namespace", "") == "c10d":  # Their schemas do not say so.
        return _tensors_in(args[:1])
    arguments = func._schema.arguments if hasattr(func, "_schema") else []
    given = dict(zip((arg.name for arg in arguments), args, strict=False)) | kwargs
    written = [arg.name for arg in arguments if arg.alias_info and arg.alias_info.is_write]
    return _tensors_in([given.get(name) for name in written])


def _span(tensor: Any) -> _Span | None:
    """Return the memory that holds this rank's part of the tensor, if it is a plain array."""
    # A DTensor holds its shard, and a functional collective's result the tensor to wait for.
    while (inner := getattr(tensor, "_local_tensor", getattr(tensor, "elem", None))) is not None:
        tensor = inner
    if tensor.layout != torch.strided or tensor.is_nested or hasattr(tensor, "__tensor_flatten__"):
        return None
    extent = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start, size = tensor.storage_offset(), tensor.element_size()
    stop = start + extent + 1 if tensor.numel() else start
    return StorageWeakRef(tensor.untyped_storage()), start * size, stop * size


def _own_dtypes(output: Tensor, operator: str) -> set[torch.dtype]:
    if not (output.is_floating_point() and output.numel()):
        return set()
    tf32 = output.dtype == torch.float32 and output.is_cuda and _allows_tf32(operator)
    return {torch.float16 if tf32 else output.dtype}


def turn_tf32_off() -> None:
    """cuDNN's public flag refuses to be set once torch's test helpers have been imported."""
    torch._C._set_cudnn_allow_tf32(False)
    torch.set_float32_matmul_precision("highest")


def _allows_tf32(operator: str) -> bool:
    """Tell whether torch's settings let this CUDA operator compute float32 values in TF32."""
    backends: Any = torch.backends
    if "convolution" in operator:
        return bool(backends.cudnn.conv.fp32_precision == "tf32")
    if "cudnn_rnn" in operator:
        return bool(backends.cudnn.rnn.fp32_precision == "tf32")
    return "mm." in operator and backends.cuda.matmul.fp32_precision == "tf32"
