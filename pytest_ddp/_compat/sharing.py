"""Pickling as `multiprocessing` does for a new process, so that queues and tensors stay shared."""

import importlib
import io
import multiprocessing
import pickle
from collections import ChainMap
from multiprocessing import context, reduction, resource_sharer
from typing import Any, ClassVar, NamedTuple

import cloudpickle


class Parcel(NamedTuple):
    """A pickled value, with the key by which its descriptors are fetched from the sender."""

    data: bytes
    key: bytes


class _Starter:
    """Stands for the object that starts a process, without which no queue or lock is sent."""

    DupFd = resource_sharer.DupFd

    def duplicate_for_child(self, fd: int) -> int:
        return fd


def pack(value: object) -> Parcel:
    """Pickle a value for one other process."""
    importlib.import_module("torch.multiprocessing")  # It teaches the pickler to share tensors.

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        """It takes closures too."""

        dispatch_table: ClassVar[Any] = ChainMap(
            reduction.ForkingPickler._extra_reducers,  # type: ignore[attr-defined]
            cloudpickle.Pickler.dispatch_table,
        )

    buffer = io.BytesIO()
    context.set_spawning_popen(_Starter())  # type: ignore[arg-type]
    try:
        Pickler(buffer).dump(value)
    finally:
        context.set_spawning_popen(None)
    return Parcel(buffer.getvalue(), bytes(multiprocessing.current_process().authkey))


def unpack(parcel: Parcel) -> Any:
    multiprocessing.current_process().authkey = parcel.key
    return pickle.loads(parcel.data)
