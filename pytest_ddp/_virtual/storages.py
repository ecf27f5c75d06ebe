"""Labels for tensors that come into being past the mode: from files, arrays and other processes."""

import functools
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.multiprocessing.reductions
from torch import Tensor

from pytest_ddp._compat.torch import modes
from pytest_ddp._virtual import driver, generators, labels
from pytest_ddp._virtual.driver import CPU
from pytest_ddp._virtual.labels import Label, attach, label_storage, new_label
from pytest_ddp._virtual.mode import MODE

__tracebackhide__ = True

#: torch asks those with a lower number first, and has the CPU's at 10.
_TAGGER_PRIORITY = 5
_set = Tensor.set_
_TYPES = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")


def install() -> None:
    storage: Any = torch.UntypedStorage
    storage.to = functools.partialmethod(_move_storage, storage.to)
    storage.cpu = lambda self: self.to(device="cpu")
    torch.serialization.register_package(_TAGGER_PRIORITY, _tag, lambda storage, tag: None)
    ForkingPickler.register(storage, _share_storage)
    for name in ("from_numpy", "frombuffer"):
        setattr(torch, name, _making_on_cpu(getattr(torch, name)))
    tensor_class: Any = Tensor
    tensor_class.set_, tensor_class.__init__ = _set_storage, _label_new_tensor
    for name in (f"{kind}Tensor" for kind in _TYPES):
        real = getattr(torch, name)
        for module in (torch, torch.cuda):
            attributes = {"real": real, "dtype": real.dtype, "is_cuda": module is torch.cuda}
            attributes |= {"__module__": module.__name__, "__qualname__": name}
            setattr(module, name, _TensorType(f"{module.__name__}.{name}", (), attributes))
    torch.set_default_tensor_type = _set_default_tensor_type
    torch.set_rng_state = torch.random.set_rng_state = _set_rng_state


def _label_of(storage: Any) -> Label | None:
    untyped = storage.untyped() if isinstance(storage, torch.TypedStorage) else storage
    return getattr(untyped, "ddp_label", None)


def _tag(storage: Any) -> str | None:
    """Name the device that a checkpoint remembers for this storage."""
    label = _label_of(storage)
    return driver.name_of(label.device) if label and label.device != CPU else None


def _move_storage(
    storage: Any, original: Callable[..., Any], *, device: Any, non_blocking: bool = False
) -> Any:
    """This is how `torch.load` and unpickling put a tensor on a GPU."""
    with modes.real_world():
        index, old = labels.index_of(device), _label_of(storage)
        if index is None:
            return original(storage, device=torch.device(device))
        if index == (old.device if old else CPU):
            return storage
        label_storage(copy := storage.clone(), new_label(index, "loaded"))
    return copy


def _share_storage(storage: Any) -> tuple[Any, ...]:
    """Keep the label of a storage that multiprocessing sends, as CUDA's IPC keeps the device."""
    rebuild, arguments = torch.multiprocessing.reductions.reduce_storage(storage)
    label = _label_of(storage)
    if label is None or label.device == CPU:
        return rebuild, arguments
    return _rebuild_on_gpu, (rebuild, arguments, label)


def _rebuild_on_gpu(rebuild: Callable[..., Any], arguments: tuple[Any, ...], label: Label) -> Any:
    label_storage(storage := rebuild(*arguments), label)
    return storage


def _label_as_cpu(tensor: Tensor, verb: str) -> Tensor:
    """Inside a call such as `deepcopy`, everything seems to be on the CPU, which proves nothing."""
    if modes.is_on(MODE):
        with modes.real_world():
            attach(tensor, new_label(CPU, verb))
    return tensor


def _making_on_cpu(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def make(*args: Any, **kwargs: Any) -> Tensor:
        with modes.real_world():
            tensor = function(*args, **kwargs)
        return _label_as_cpu(tensor, "made")

    return make


def _set_storage(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A CPU tensor's new storage has come from a file or from a loader's worker."""
    old = labels.label_of(tensor)
    _set(tensor, *args, **kwargs)
    if old and old.device == CPU and args and not isinstance(args[0], Tensor):
        return _label_as_cpu(tensor, "loaded")
    attach(tensor, old)
    return tensor


def _label_new_tensor(tensor: Tensor, *args: Any, **kwargs: Any) -> None:
    """`torch.Tensor(3, 4)` calls this, and so does the constructor of each subclass."""
    if type(tensor) is Tensor and not (args and isinstance(args[0], Tensor)):
        _label_as_cpu(tensor, "made")


class _TensorType(type):
    """Takes the place of a type such as `torch.LongTensor` or `torch.cuda.FloatTensor`."""

    real: Any
    is_cuda: bool
    layout, is_sparse = torch.strided, False

    def __call__(cls, *args: Any, device: Any = None) -> Tensor:
        tensor = _making_on_cpu(cls.real)(*args)
        return tensor.cuda(device) if cls.is_cuda else tensor

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.real) and value.is_cuda == cls.is_cuda


def _set_default_tensor_type(t: Any) -> None:
    kind = functools.reduce(getattr, t.split(".")[1:], torch) if isinstance(t, str) else t
    torch.set_default_dtype(kind.dtype)
    torch.set_default_device("cuda" if kind.is_cuda else None)


def _set_rng_state(new_state: Tensor) -> None:
    torch.default_generator.set_state(generators.require_state_on_cpu(new_state))
