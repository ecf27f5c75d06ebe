"""The operators behind SyncBatchNorm, for which torch has only CUDA kernels.

With these, torch's own SyncBatchNorm runs, and makes the collectives that it makes on GPUs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytest_ddp._virtual.labels import attach, tensors_in
from pytest_ddp._virtual.mixtures import label_for_result
from pytest_ddp._virtual.mode import Function, operation_of, rule

__tracebackhide__ = True


def _kernel(body: Callable[..., Any]) -> None:
    @rule(body.__name__)
    def run(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        label = label_for_result(operation_of(func), args, kwargs, tensors_in(args))
        attach(result := body(*args, **kwargs), label)
        return result


def _precise(batch: Tensor) -> Tensor:
    return batch.to(torch.promote_types(batch.dtype, torch.float32))


def _other_dims(batch: Tensor) -> list[int]:
    return [0, *range(2, batch.dim())]


def _per_channel(values: Tensor, batch: Tensor) -> Tensor:
    return values.view(-1, *[1] * (batch.dim() - 2))


@_kernel
def batch_norm_stats(batch: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_precise(batch), _other_dims(batch), correction=0)
    return mean, (variance + eps).rsqrt()


@_kernel
def batch_norm_gather_stats_with_counts(
    batch: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = counts.to(means.dtype).sum()
    shares = counts.to(means.dtype)[:, None] / total
    mean = (shares * means).sum(0)
    variance = (shares * (invstds.pow(-2) - eps + (means - mean).square())).sum(0)
    for running, new in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.lerp_(new.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


@_kernel
def batch_norm_elemt(
    batch: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    eps: float,
) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    result = (batch - _per_channel(mean, batch)) * _per_channel(scale, batch)
    return (result if bias is None else result + _per_channel(bias, batch)).to(batch.dtype)


@_kernel
def batch_norm_backward_reduce(
    grad: Tensor, batch: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, ...]:
    grad_sum = _precise(grad).sum(_other_dims(batch))
    products = (grad * (batch - _per_channel(mean, batch))).sum(_other_dims(batch))
    dtype = mean.dtype if weight is None else weight.dtype
    return grad_sum, products, (products * invstd).to(dtype), grad_sum.to(dtype, copy=True)


@_kernel
def batch_norm_backward_elemt(
    grad: Tensor,
    batch: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    grad_sum: Tensor,
    products: Tensor,
    counts: Tensor,
) -> Tensor:
    total, centred = counts.sum(), batch - _per_channel(mean, batch)
    slope = _per_channel(products / total * invstd.square(), batch)
    scale = _per_channel(invstd if weight is None else invstd * weight, batch)
    result = (grad - _per_channel(grad_sum / total, batch) - centred * slope) * scale
    return result.to(batch.dtype)
