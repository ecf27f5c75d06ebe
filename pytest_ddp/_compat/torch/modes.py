"""Private parts of torch around a `TorchFunctionMode` that stays on, for virtual GPUs."""

import functools
import importlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, overrides
from torch.nn import Parameter
from torch.utils._device import DeviceContext, _device_constructors

from pytest_ddp._common.modules import after_import

__tracebackhide__ = True

Function = Callable[..., Any]
_C: Any = torch._C
#: A block in which no mode and no subclass sees torch's calls.
real_world: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunction
is_any_autocast_on: Callable[[], bool] = _C._is_any_autocast_enabled
_untyped_storage = _C.TensorBase.untyped_storage
#: The dispatch key of a backend that nobody has beside CUDA, which has no kernels of its own.
_SPARE_AUTOCAST = _C.DispatchKey.AutocastIPU
_libraries: list[torch.library.Library] = []
#: In the state of a CPU generator, where the 624 words of its Mersenne Twister are.
_WORDS = slice(24, 24 + 624 * 8)
_SEEDED_STATE = torch.Generator().manual_seed(0).get_state().numpy().tobytes()
_from_buffer = torch.frombuffer


def _modes() -> list[Any]:
    return [_C._get_function_stack_at(n) for n in range(_C._len_torch_function_stack())]


def is_on(mode: overrides.TorchFunctionMode) -> bool:
    return bool(_C._is_torch_function_mode_enabled()) and mode in _modes()


@contextmanager
def with_mode_on(mode: overrides.TorchFunctionMode) -> Iterator[None]:
    if is_on(mode):
        yield
        return
    with _C._EnableTorchFunction():
        if mode in _modes():
            yield
        else:
            with mode:
                yield


def default_device() -> torch.device | None:
    """Return the device of a `set_default_device`, whose mode would see a call after ours."""
    contexts = [mode for mode in _modes() if isinstance(mode, DeviceContext)]
    return contexts[-1].device if contexts else None


def is_factory(func: Function) -> bool:
    return func in _device_constructors()


def has_own_torch_function(types: Iterable[Any]) -> bool:
    """Say whether torch would hand a call with these types to one of them, after the modes."""
    disabled = _C._disabled_torch_function_impl
    for kind in types:
        if kind is not Tensor and kind.__torch_function__ is not disabled:
            return bool(_C._is_torch_function_enabled())
    return False


def name_and_module(func: Any) -> tuple[str, str]:
    """Name what a mode is given. The module of an operator is its namespace, such as "aten"."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(func.__self__, "fget", func.__self__)
        return f"{name[2:5]} {attribute.__name__}", "torch"
    if isinstance(func, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        return name.partition(".")[0], func.__module__.rpartition(".")[2]
    return name, getattr(func, "__module__", None) or "torch"


def tags_of(name: str) -> set[torch.Tag]:
    """Return the tags of the operators that a function or a method of this name stands for."""
    plain = re.sub(r"^__(?:[ri](?=\w{2,}__$))?(\w+)__$", r"\1", name)
    plain = {"truediv": "div", "floordiv": "div", "mod": "remainder"}.get(plain, plain)
    plain = f"bitwise_{plain}" if plain in ("and", "or", "xor") else plain
    packet = getattr(torch.ops.aten, plain, None) if plain.isidentifier() else None
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return set()
    return {tag for overload in packet.overloads() for tag in getattr(packet, overload).tags}


def storage_of(tensor: Any) -> object:
    """Return the storage that holds a tensor's values; for a wrapper, that of its inner tensor."""
    if type(tensor) is Tensor or type(tensor) is Parameter:
        try:
            return _untyped_storage(tensor)
        except NotImplementedError:
            pass
    with real_world():
        if _C._functorch.is_functorch_wrapped_tensor(tensor):
            return storage_of(_C._functorch.get_unwrapped(tensor))
        if _C._functorch.is_legacy_batchedtensor(tensor):  # Autograd's own vmap hides its values.
            return None
        if hasattr(tensor, "__tensor_flatten__"):
            inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
            return next((storage_of(part) for part in inner if isinstance(part, Tensor)), None)
        if tensor.layout is torch.strided:
            return _untyped_storage(tensor)
        if tensor.is_sparse:
            return storage_of(tensor._values())
        return None if tensor.is_mkldnn else storage_of(tensor.values())


def cpu_state_from(random_bytes: Callable[[int], bytes]) -> Tensor:
    """Return a state for a CPU generator. `manual_seed` would use only 32 bits of a seed."""
    state = bytearray(_SEEDED_STATE)
    state[_WORDS] = random_bytes(_WORDS.stop - _WORDS.start)
    # A word is stored in eight bytes, of which a generator keeps four.
    tensor: Tensor = _from_buffer(state, dtype=torch.uint8)
    tensor[_WORDS].view(torch.int32)[1::2] = 0
    return tensor


def add_autocast_kernels(policies: Mapping[str, Function]) -> None:
    """Send these operators through their policies in `own_autocast`. Each gets the operator."""
    fallback, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend((fallback, aten))
    fallback.fallback(torch.library.fallthrough_kernel, _SPARE_AUTOCAST.name)
    for name, policy in policies.items():
        packet = getattr(torch.ops.aten, name, None)
        overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
        native = [overload for overload in overloads if _C._dispatch_has_kernel(overload.name())]
        # The recurrent layers are cast further down, in an operator of cuDNN's.
        is_recurrent = name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
        for overload in native:
            if is_recurrent or is_autocast_on_cuda(overload.name()):
                kernel = functools.partial(_autocast_kernel, policy, overload)
                aten.impl(overload, kernel, _SPARE_AUTOCAST.name, with_keyset=True)


def is_autocast_on_cuda(operator: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(operator, "AutocastCUDA"))


def _autocast_kernel(policy: Function, overload: Any, keyset: Any, /, *args: Any, **kw: Any) -> Any:
    with _C._SetExcludeDispatchKeyGuard(_SPARE_AUTOCAST, True):
        below = functools.partial(overload.redispatch, keyset.remove(_SPARE_AUTOCAST))
        return policy(below, *args, **kw)


@contextmanager
def own_autocast(is_on: bool) -> Iterator[None]:
    """Turn the CPU's autocast off in the block, and perhaps the kernels that were added on."""
    with (
        _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.AutocastCPU, True),
        _C._IncludeDispatchKeyGuard(_SPARE_AUTOCAST),
        _C._SetExcludeDispatchKeyGuard(_SPARE_AUTOCAST, not is_on),
    ):
        yield


def around_autograd_engine(context: Callable[[Any, Any], AbstractContextManager[None]]) -> None:
    """Enter `context`, given the outputs and their gradients, around each backward pass."""
    run = torch.autograd._engine_run_backward

    def run_backward(outputs: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
        with context(outputs, gradients):
            return run(outputs, gradients, *args, **kwargs)

    vars(torch.autograd)["_engine_run_backward"] = run_backward


def wrap_callbacks(wrap: Callable[[Function], Function]) -> None:
    """Pass the callbacks of futures, and the hooks on saved tensors, through `wrap`."""
    for name in ("then", "add_done_callback"):
        setattr(_C.Future, name, _with_wrapped_callback(getattr(_C.Future, name), wrap))
    make_future, push = _C.Future.__init__, _C._autograd._push_saved_tensors_default_hooks
    _C.Future.__init__ = lambda future, devices=(): make_future(future, [])
    _C._autograd._push_saved_tensors_default_hooks = lambda *hooks: push(*map(wrap, hooks))
    # An operator saves its result before that has a label, and so a recomputation would differ.
    checks = torch.utils.checkpoint._allowed_determinism_checks_to_fns
    checks["default"] = lambda tensor: {"shape": tensor.shape, "dtype": tensor.dtype}


def _with_wrapped_callback(method: Function, wrap: Callable[[Function], Function]) -> Function:
    return lambda future, callback: method(future, wrap(callback))


def wrap_grouping(replacement: Function) -> None:
    """Give `replacement` the function that groups tensors by their real device, and its calls."""
    original = _C._group_tensors_by_device_and_dtype
    _C._group_tensors_by_device_and_dtype = functools.partial(replacement, original)


def wrap_torchscript(replacement: Function) -> None:
    for owner in (_C.ScriptFunction, _C.ScriptMethod):
        owner.__call__ = _as_method(replacement, owner.__call__)


def keep_fake_tensors_on_cpu() -> None:
    """A tracer such as `torch.export` copies each device, and would crash on a virtual one."""
    converter: Any = importlib.import_module("torch._subclasses.fake_tensor").FakeTensorConverter

    def in_real_world(original: Function, *args: Any, **kwargs: Any) -> Any:
        with real_world():
            return original(*args, **kwargs)

    converter.from_real_tensor = _as_method(in_real_world, converter.from_real_tensor)


def _as_method(replacement: Function, original: Function) -> Function:
    return lambda *args, **kwargs: replacement(original, *args, **kwargs)


def wrap_dtensor(
    mode: overrides.TorchFunctionMode, drawing: Callable[[Any], AbstractContextManager[None]]
) -> None:
    """Make DTensor's dispatch, which runs with the mode off, see the CPU throughout."""
    make_wrapper = Tensor._make_wrapper_subclass

    def make_on_cpu(*args: Any, **kwargs: Any) -> Any:
        if getattr(kwargs.get("device"), "type", kwargs.get("device")) == "cuda":
            kwargs["device"] = "cpu"
        with real_world():
            return make_wrapper(*args, **kwargs)

    def device_type(mesh: Any) -> str:
        return "cpu" if mesh._device_type == "cuda" and not is_on(mode) else str(mesh._device_type)

    Tensor._make_wrapper_subclass = staticmethod(make_on_cpu)  # type: ignore[method-assign]
    meshes: Any = importlib.import_module("torch.distributed.device_mesh")
    meshes.DeviceMesh.device_type = property(
        device_type, lambda mesh, value: setattr(mesh, "_device_type", value)
    )
    after_import("torch.distributed.tensor", lambda: _track_draws(mode, drawing))


def _track_draws(
    mode: overrides.TorchFunctionMode, drawing: Callable[[Any], AbstractContextManager[None]]
) -> None:
    """Let DTensor's tracker of random state work in the virtual world."""
    random: Any = importlib.import_module("torch.distributed.tensor._random")
    tracker = random.OffsetBasedRNGTracker

    def in_virtual_world(function: Function) -> Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            # torch 2.6 passes the tracker the mesh's type of device, as its dispatch sees that.
            with with_mode_on(mode):
                return function(*("cuda" if arg == "cpu" else arg for arg in args), **kwargs)

        return call

    dispatch: Any = importlib.import_module("torch.distributed.tensor._dispatch")
    dispatch.is_rng_supported_mesh = in_virtual_world(dispatch.is_rng_supported_mesh)
    tracker.__init__, region = in_virtual_world(tracker.__init__), tracker._distribute_region
    tracker._distribute_region = lambda *a, **k: drawing(functools.partial(region, *a, **k))
