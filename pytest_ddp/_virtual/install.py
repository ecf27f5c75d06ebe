"""Putting virtual GPUs in the place of CUDA and NCCL, for the rest of this process's life."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pytest_ddp._common.modules import after_import
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import notices, stdlib
from pytest_ddp._compat.torch import cuda, modes, work
from pytest_ddp._compat.torch import nccl as nccl_compat
from pytest_ddp._virtual import (
    batch_norm,  # noqa: F401  (It adds rules.)
    data_parallel,
    driver,
    generators,
    kernels,  # noqa: F401  (It adds rules.)
    labels,
    messages,
    mixtures,
    nccl,
    storages,
    streams,
    tensor_rules,
)
from pytest_ddp._virtual.driver import CPU
from pytest_ddp._virtual.mode import MODE, Function, virtual_world

__tracebackhide__ = True


def install() -> None:
    """Call it in the main thread. In a fork of a process that has, it only starts CUDA afresh."""
    with notices.required("virtual GPUs"):
        _patch_torch()
    driver.restart()


@functools.cache
def _patch_torch() -> None:
    cuda.replace_driver(driver, streams, _initialize)
    cuda.refuse_graphs(lambda *args, **kwargs: driver.cannot_imitate("CUDA graphs"))
    torch.Generator = generators.Generator  # type: ignore[misc]
    os.register_at_fork(after_in_child=driver.note_fork)
    storages.install()
    data_parallel.install()
    _keep_the_mode_on()
    _imitate_nccl()
    modes.wrap_grouping(tensor_rules.group_by_device)
    modes.wrap_torchscript(_call_torchscript)
    modes.keep_fake_tensors_on_cpu()
    modes.wrap_dtensor(MODE, _drawing_for_shard)
    after_import("torch._dynamo", lambda: torch.compiler.set_stance("force_eager"))
    after_import("triton.runtime.jit", lambda: cuda.refuse_triton(driver.cannot_imitate))
    MODE.__enter__()


def _initialize() -> tuple[torch.Generator, ...]:
    if not driver.start_driver():
        raise RuntimeError("No CUDA GPUs are available")
    return generators.default_generators()


def _keep_the_mode_on() -> None:
    """torch runs the user's code in several places where it has turned the mode off."""
    stdlib.around_each_thread(virtual_world)
    modes.around_autograd_engine(_in_backward)
    modes.wrap_callbacks(_for_later)


@contextmanager
def _in_backward(outputs: Any, gradients: Any) -> Iterator[None]:
    with modes.real_world():
        for output, gradient in zip(outputs, gradients, strict=False):
            mixtures.require_gradient_beside(output, gradient)
        known = filter(None, map(labels.label_of, labels.tensors_in(outputs)))
        label = next(known, None)
    outer = driver.thread.likely_device
    driver.thread.likely_device = label.device if label else outer
    try:
        with virtual_world():
            yield
    finally:
        driver.thread.likely_device = outer


def _for_later(callback: Function) -> Function:
    """Return a callback that runs as if in this thread, wherever and whenever torch calls it."""
    state = dict(vars(driver.thread))

    def call(*args: Any) -> Any:
        outer = dict(vars(driver.thread))
        vars(driver.thread).update(state)
        try:
            with virtual_world():
                return callback(*args)
        finally:
            vars(driver.thread).clear()
            vars(driver.thread).update(outer)

    return call


def _call_torchscript(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Its operators bypass the mode. A result is on the GPU of its inputs, or else not known."""
    with modes.real_world():
        result = original(*args, **kwargs)
        found = set(map(labels.label_of, labels.tensors_in((*args, *kwargs.values()))))
        if len(on_gpus := {label.device: label for label in found if label}) == 1:
            labels.attach(result, next((v for k, v in on_gpus.items() if k != CPU), None))
    return result


@contextmanager
def _drawing_for_shard(region: Callable[[], Any]) -> Iterator[None]:
    """DTensor gives each shard its own offset in the GPU's generator, in a `region` of its own."""
    with ExitStack() as stack:
        with virtual_world():
            stack.enter_context(region())
        with generators.drawing_on(driver.current_device()):
            yield
        with virtual_world():
            stack.close()


def _imitate_nccl() -> None:
    nccl_compat.pretend_to_have_nccl(driver.cannot_imitate)
    nccl_compat.make_groups_on_gloo(nccl.make_group)
    nccl_compat.replace_methods(
        nccl.call_method, nccl.backends_of, lambda: modes.is_on(MODE), nccl.coalesce
    )
    nccl_compat.around_ddp_setup(functools.partial(nccl.native_call, "DistributedDataParallel"))
    nccl_compat.replace_batches(_batch_isend_irecv)
    work.replace(dist.Work, "wait", messages.wait)


def _batch_isend_irecv(original: Function, ops: list[dist.P2POp]) -> Any:
    with modes.real_world():
        tensors: list[Tensor] = [op.tensor for op in ops if isinstance(op, dist.P2POp)]
        is_valid = bool(ops) and len(tensors) == len(ops) and len({op.group for op in ops}) == 1
        if is_valid and nccl.is_nccl(ops[0].group, tensors):
            return nccl.post_batch(original, ops)
        return original(ops)
