"""Streams and events. Work on a virtual GPU is done when its call returns, so nothing waits."""

import itertools
import threading
from typing import Any

import torch

from pytest_ddp._common.unpatched import time
from pytest_ddp._compat.torch import modes
from pytest_ddp._virtual import driver, labels

__tracebackhide__ = True

_RealStream: Any = torch.Stream
_RealEvent: Any = torch.Event
#: torch's number for CUDA among the types of device.
_CUDA = 1
_stream_ids = itertools.count(1)


class _Selected(threading.local):
    """This thread's current stream on each GPU, where that is not the default one."""

    def __init__(self) -> None:
        self.ids: dict[int, int] = {}
        #: The streams that were current as each open `with stream:` block began.
        self.outer: list[tuple[Stream, Stream]] = []


_selected = _Selected()


class Stream(_RealStream):  # type: ignore[misc]
    """Takes the place of `torch.cuda.Stream` and of `torch.Stream`."""

    def __new__(cls, device: Any = None, priority: int = 0, **ids: int) -> Any:
        with modes.real_world():
            if not ids:
                index = labels.index_of("cuda" if device is None else device)
                if index is None or index == driver.CPU:
                    return _RealStream(device)
                ids = {"stream_id": next(_stream_ids), "device_index": index, "device_type": _CUDA}
            return super().__new__(cls, **ids)

    def __init__(self, device: Any = None, priority: int = 0, **ids: int) -> None:
        self.priority, self.cuda_stream = priority, self.stream_id

    def __enter__(self) -> "Stream":
        _selected.outer.append((current(self.device_index), current(driver.current_device())))
        select(self.stream_id, self.device_index)
        return self

    def __exit__(self, *error: object) -> None:
        for stream in _selected.outer.pop():
            select(stream.stream_id, stream.device_index)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def record_event(self, event: "Event | None" = None) -> "Event":
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False


class Event(_RealEvent):  # type: ignore[misc]
    """Takes the place of `torch.cuda.Event` and of `torch.Event`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        with modes.real_world():
            return super().__new__(cls, device="cpu")

    def __init__(self, enable_timing: Any = False, *args: Any, **kwargs: Any) -> None:
        self._is_timed, self._recorded_at = bool(enable_timing), 0.0
        self._device: torch.device | None = None

    @property
    def device(self) -> torch.device | None:
        return self._device

    def record(self, stream: Stream | None = None) -> None:
        self._device = (stream or current(driver.current_device())).device
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._device is None or end_event._device is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._recorded_at - self._recorded_at) * 1000

    def wait(self, stream: Stream | None = None) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True


def ids_of_current(index: int) -> tuple[int, int, int]:
    return _selected.ids.get(index, 0), driver.require_gpu(index), _CUDA


def ids_of_default(index: int) -> tuple[int, int, int]:
    return 0, driver.require_gpu(index), _CUDA


def current(index: int) -> Stream:
    return Stream(stream_id=ids_of_current(index)[0], device_index=index, device_type=_CUDA)


def select(stream_id: int, device_index: int, device_type: int = _CUDA) -> None:
    """Make a stream the current one, and its GPU the current device."""
    driver.exchange_device(device_index)
    _selected.ids[device_index] = stream_id
