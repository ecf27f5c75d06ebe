"""The native functions below `torch.cuda` and `torch.accelerator`, which virtual GPUs replace.

torch's own Python above them runs unchanged, also where a module has imported a name from it.
"""

import functools
import importlib
import logging
import uuid
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

__tracebackhide__ = True

_C: Any = torch._C
_cuda: Any = torch.cuda
#: A virtual GPU has an A100's properties, so that code which asks for bfloat16 or TF32 gets them.
_PROPERTIES = {
    "name": "pytest-ddp virtual GPU", "major": 8, "minor": 0, "total_memory": 80 << 30,
    "multi_processor_count": 108, "max_threads_per_multi_processor": 2048, "warp_size": 32,
    "regs_per_multiprocessor": 65536, "L2_cache_size": 40 << 20, "is_integrated": 0,
    "is_multi_gpu_board": 0, "gcnArchName": "pytest-ddp virtual GPU", "max_threads_per_block": 1024,
    "shared_memory_per_block": 48 << 10, "shared_memory_per_block_optin": 163 << 10,
    "shared_memory_per_multiprocessor": 164 << 10, "clock_rate": 1410000,
    "memory_clock_rate": 1593000, "memory_bus_width": 5120, "pci_domain_id": 0, "pci_device_id": 0,
}  # fmt: skip
_DO_NOTHING = (
    "_cuda_synchronize", "_cuda_emptyCache", "_cuda_ipc_collect", "_cuda_sleep",
    "_cuda_resetPeakMemoryStats", "_cuda_resetAccumulatedMemoryStats",
    "_cuda_set_sync_debug_mode", "_cuda_record_memory_history", "_cuda_clearCublasWorkspaces",
    "_cuda_record_memory_history_legacy", "_cuda_attach_out_of_memory_observer",
    "_cuda_cudaCachingAllocator_set_allocator_settings", "_cuda_set_cudnn_benchmark_limit",
    "_accelerator_synchronizeDevice", "_accelerator_emptyCache", "_accelerator_emptyHostCache",
    "_accelerator_resetPeakStats", "_accelerator_resetAccumulatedStats",
    "_accelerator_setAllocatorSettings", "_cuda_cudaCachingAllocator_enable",
    "_cuda_resetPeakHostMemoryStats", "_cuda_resetAccumulatedHostMemoryStats",
)  # fmt: skip
_POOLED_STATISTICS = (
    "allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes", "inactive_split_bytes",
    "allocation", "segment", "active", "inactive_split",
)  # fmt: skip


def replace_driver(driver: Any, streams: Any, initialize: Callable[[], Any]) -> None:
    """Answer by those two modules of `_virtual`. `initialize` returns the GPUs' generators."""
    gpu, memory = torch.device("cuda"), (_PROPERTIES["total_memory"],) * 2
    fractions: dict[int, float] = {}
    vars(_C).update(
        dict.fromkeys(_DO_NOTHING, _returning(None)),
        _has_cuda=True,
        _cuda_init=lambda: setattr(_cuda, "default_generators", initialize()),
        _cuda_getDeviceCount=driver.start_driver,
        _cuda_getDevice=driver.current_device,
        _cuda_setDevice=driver.set_device,
        _cuda_getCurrentStream=streams.ids_of_current,
        _cuda_getDefaultStream=streams.ids_of_default,
        _cuda_getCurrentRawStream=lambda index: streams.ids_of_current(index)[0],
        _cuda_setStream=streams.select,
        _cuda_getArchFlags=_returning("sm_80"),
        _cuda_canDeviceAccessPeer=_returning(True),
        _cuda_get_sync_debug_mode=_returning(0),
        _cuda_get_cudnn_benchmark_limit=_returning(10),
        _cuda_getAllocatorBackend=_returning("native"),
        _cuda_setMemoryFraction=lambda fraction, index: fractions.update({index: fraction}),
        _cuda_getMemoryFraction=lambda index: fractions.get(index, 1.0),
        _cuda_memoryStats=_memory_statistics,
        _cuda_hostMemoryStats=dict,
        _cuda_memorySnapshot=lambda *args: {"segments": [], "device_traces": []},
        _get_accelerator=_returning(gpu),
        _accelerator_getAccelerator=_returning(gpu),
        _accelerator_deviceCount=driver.start_driver,
        _accelerator_getDeviceIndex=driver.current_device,
        _accelerator_setDeviceIndex=driver.set_device,
        _accelerator_exchangeDevice=driver.exchange_device,
        _accelerator_maybeExchangeDevice=driver.exchange_device,
        _accelerator_getStream=streams.current,
        _accelerator_setStream=torch.cuda.set_stream,
        _accelerator_isAllocatorInitialized=torch.cuda.is_initialized,
        _accelerator_getDeviceStats=_memory_statistics,
        _accelerator_getMemoryInfo=_returning(memory),
    )
    vars(_cuda).update(
        _cudart=SimpleNamespace(
            cudaMemGetInfo=_returning(memory),
            cudaProfilerStart=_returning(0),
            cudaProfilerStop=_returning(0),
            cudaHostRegister=_returning(0),
            cudaHostUnregister=_returning(0),
            cudaError=SimpleNamespace(success=0),
        ),
        _is_in_bad_fork=driver.is_in_bad_fork,
        _exchange_device=driver.exchange_device,
        _maybe_exchange_device=driver.exchange_device,
        _device_count_nvml=lambda: len(driver.visible_gpus()),
        _get_device_properties=lambda index: SimpleNamespace(
            **_PROPERTIES,
            uuid=uuid.uuid5(uuid.NAMESPACE_DNS, driver.identity_of(index)),
            pci_bus_id=driver.visible_gpus()[index],
        ),
        **dict.fromkeys(("utilization", "memory_usage", "temperature"), _returning(0)),
        **dict.fromkeys(("power_draw", "clock_rate", "device_memory_used"), _returning(0)),
    )
    for module in (torch, _cuda, _cuda.streams):
        vars(module).update(Stream=streams.Stream, Event=streams.Event)
    _cuda.graphs._cuda_isCurrentStreamCapturing = _returning(False)
    marks = ("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA")
    _cuda.nvtx._nvtx = SimpleNamespace(**dict.fromkeys(marks, _returning(0)))
    vars(torch.version)["cuda"] = torch.version.cuda or "12.8"
    # With a version of CUDA, this module complains on import that Triton is missing.
    logging.getLogger("torch.utils.flop_counter").addFilter(lambda r: "triton" not in str(r.msg))
    # cuDNN is said to be there, and takes no tensor, so that no weights are laid out for it.
    cudnn: Any = importlib.import_module("torch.backends.cudnn")
    vars(cudnn.m).update(is_available=_returning(True), is_acceptable=_returning(False))
    cudnn.m.version = _returning(91000)
    getattr(torch.get_device_module, "cache_clear", _returning(None))()
    _explain_bad_forks(driver.FORKED)
    _profile_only_the_cpu()


def _profile_only_the_cpu() -> None:
    """Or else the profiler asks the real driver for an event, and warns, in each operator."""
    profiler: Any = torch.autograd.profiler
    set_up = profiler.profile.__init__

    @functools.wraps(set_up)
    def set_up_for_cpu(profile: Any, *args: Any, **kwargs: Any) -> None:
        set_up(profile, *args, **kwargs | {"use_cpu": True})
        if getattr(profile, "use_device", None) == "cuda":
            profile.profiler_kind = profiler.ProfilerState.KINETO
            profile.kineto_activities = {profiler.ProfilerActivity.CPU}

    profiler.profile.__init__ = set_up_for_cpu


def _explain_bad_forks(text: str) -> None:
    initialize = _cuda._lazy_init

    def initialize_unless_forked() -> None:
        if _cuda._is_in_bad_fork():
            raise RuntimeError(text)
        initialize()

    _cuda._lazy_init = initialize_unless_forked


def forget_initialization() -> None:
    _cuda._initialized, _cuda._cached_device_count = False, None


def _returning(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _memory_statistics(index: int) -> dict[str, Any]:
    """Memory is not modelled, so each figure is 0."""
    counts = dict.fromkeys(("current", "peak", "allocated", "freed"), 0)
    pools = dict.fromkeys(("all", "small_pool", "large_pool"), counts)
    return {
        **dict.fromkeys(_POOLED_STATISTICS, pools),
        **dict.fromkeys(("oversize_allocations", "oversize_segments"), counts),
        **dict.fromkeys(("num_alloc_retries", "num_ooms", "max_split_size"), 0),
    }


def refuse_graphs(refuse: Callable[..., Any]) -> None:
    _cuda.CUDAGraph.__new__ = _cuda.graph.__init__ = refuse
    _cuda.graphs._graph_pool_handle = refuse
    if hasattr(torch.accelerator, "Graph"):
        torch.accelerator.Graph.__new__ = refuse  # type: ignore[method-assign]


def refuse_triton(refuse: Callable[[str], Any]) -> None:
    """The interpreter that TRITON_INTERPRET=1 selects is of another class, and still runs."""
    kernels: Any = importlib.import_module("triton.runtime.jit")
    kernels.JITFunction.run = lambda *args, **kwargs: refuse("Triton's kernels")


def replace_copies(
    broadcast: Callable[..., Any], scatter: Callable[..., Any], gather: Callable[..., Any]
) -> None:
    """Replace the native functions by which DataParallel copies tensors between GPUs."""
    vars(_C).update(
        _broadcast_coalesced=lambda tensors, devices, size: broadcast(tensors, devices),
        _broadcast=lambda tensor, devices: [own[0] for own in broadcast([tensor], devices)],
        _scatter=scatter,
        _gather=gather,
    )
    importlib.import_module("torch.cuda.nccl").is_available = _returning(False)  # type: ignore[attr-defined]
