"""Recording a rank's file accesses during one request, and stopping a thread at one of them."""

import importlib.util
import itertools
import site as site_module
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from inspect import currentframe
from pathlib import Path
from types import FrameType

from pytest_ddp._common.stacks import Frame, is_harness, is_standard_library, short_place, site_id
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import file_calls, file_operations
from pytest_ddp._compat.file_operations import Operation, Undo, without_folder_links
from pytest_ddp._compat.torch import files
from pytest_ddp._probe import callers
from pytest_ddp._probe.threads import Threads
from pytest_ddp._protocol.watch import Stop, Watch
from pytest_ddp._sandbox import redirects
from pytest_ddp._sandbox.view import CACHE_NAMES, is_below
from pytest_ddp.trace.events import AccessResumed, FileAccessed
from pytest_ddp.trace.journal import JournalWriter, now

_NO_DATA = ("/dev/", "/proc/", "/sys/", *(f"{path}/" for path in site_module.getsitepackages()))
_SHARED_MEMORY = "/dev/shm/"
#: The operations that follow a link, and do not act on the link itself.
_FOLLOWING = ("look", "list", "read", "create", "append", "write")
#: Code whose files are not the program's data: they are its source, or caches with their own locks.
_TOOLS = (
    "/linecache.py", "/inspect.py", "/importlib/metadata/", "/coverage/", "/triton/",
    "/multiprocessing/", *files.COMPILERS,
)  # fmt: skip
_IMPORTS = "importlib._bootstrap"
#: Libraries that only carry out the access which their caller asks for.
_CARRIERS = (files.SERIALIZATION, "/safetensors/", "/fsspec/", "/numpy/")
_INTERCEPTION = (__file__, file_calls.__file__, file_operations.__file__, redirects.__file__)
_FOLDER_MAKERS = (os.makedirs.__code__, Path.mkdir.__code__)
#: A stopped thread wakes this often, and so is never taken for part of a deadlock.
_NAP = 0.01


class AccessWatcher:
    """Writes a `FileAccessed` for each access that the user's program makes."""

    def __init__(
        self, journal: JournalWriter, threads: Threads, watch: Watch, stops: list[Stop]
    ) -> None:
        self._journal, self._threads, self.stops = journal, threads, stops
        self._watch = watch
        self._counts: defaultdict[str, itertools.count[int]] = defaultdict(itertools.count)
        self._may_go_on = threading.Event()
        self._pid = os.getpid()
        file_calls.replace_calls()
        file_operations.listen(self._record)

    def go_on(self) -> None:
        """Let the stopped thread go on."""
        self._may_go_on.set()

    def close(self) -> None:
        file_operations.listeners.remove(self._record)
        self.stops = []
        self.go_on()

    def _is_watched(self, path: str) -> bool:
        watch = self._watch
        if not watch.folder or is_below(path, [watch.folder]):
            return True
        is_cache = not set(path.split("/")).isdisjoint(CACHE_NAMES)
        is_left_out = not path or is_cache or is_below(path, watch.exceptions)
        return is_below(path, watch.more_folders) and not is_left_out

    def _record(self, operation: Operation) -> None:
        __tracebackhide__ = True
        kind, named = operation.kind, operation.path
        is_data = not named.startswith(_NO_DATA) or named.startswith(_SHARED_MEMORY)
        if not is_data or os.getpid() != self._pid:
            return
        # Another rank may have written the module that is imported.
        if kind == "read" and named.endswith(".pyc"):
            with suppress(ValueError):
                named = importlib.util.source_from_cache(named)
        is_module = kind == "read" and named.endswith(".py") and not is_standard_library(named)
        if not _is_the_programs(currentframe(), _TOOLS if is_module else (_IMPORTS, *_TOOLS)):
            return
        path = os.path.realpath(named) if kind in _FOLLOWING else without_folder_links(named)
        source = operation.source and without_folder_links(operation.source)
        if not any(map(self._is_watched, (path, source))):
            return
        stack = callers.stack_of(callers.frames_from(currentframe()))
        thread = self._threads.current()
        site = site_id(stack, kind)
        event = FileAccessed(
            (at := now()),
            thread.id,
            kind,
            path,
            site,
            next(self._counts[site]),
            _place(stack, thread.started_at),
            source=source,
            alias="" if named == path else named,
            existed=os.path.lexists(path),
            has_middle=operation.do_half is not None,
            scope=thread.scope,
            thread_age=at - thread.started_when if thread.started_when else None,
            users_line=callers.users_frame(stack),
            trainer=callers.trainer_in(stack),
            ensures=_ensured_from(currentframe(), path) if kind in ("look", "mkdir") else "",
        )
        stops = [s for s in self.stops if (s.site, s.occurrence) == (site, event.occurrence)]
        for stop in stops:
            self._stop_at(event, operation.do_half if stop.halfway else None)
        if not stops:
            self._journal.write(event)

    def _stop_at(self, event: FileAccessed, do_half: Callable[[], Undo] | None) -> None:
        undo = None
        with suppress(OSError):
            undo = do_half and do_half()
        self._may_go_on.clear()
        self._journal.write(event._replace(time=now(), stops=True))
        while self.stops and not self._may_go_on.wait(_NAP):
            pass
        if undo:
            undo()
        self._journal.write(AccessResumed(now()))


def _is_the_programs(frame: FrameType | None, left_out: tuple[str, ...]) -> bool:
    """Say whether the access is made for the user's code, and not for Python's or the harness's."""
    through_library = False
    while frame is not None:
        path = frame.f_code.co_filename
        if any(part in path for part in left_out):
            return False
        if callers.owner_of(path) is callers.Owner.USER:
            return True
        if is_harness(path) and path not in _INTERCEPTION:
            return through_library  # The user's code may be an installed package.
        through_library |= not (is_standard_library(path) or is_harness(path) or path[0] == "<")
        frame = frame.f_back
    return True  # It is a library's own thread.


def _ensured_from(frame: FrameType | None, path: str) -> str:
    """Return the top folder that the call in progress makes if need be, and else takes as it is."""
    while (
        frame is not None and callers.owner_of(frame.f_code.co_filename) is not callers.Owner.USER
    ):
        if frame.f_code in _FOLDER_MAKERS and frame.f_locals["exist_ok"]:
            return "/" if frame.f_locals.get("parents", True) else path
        frame = frame.f_back
    return ""


def _place(stack: tuple[Frame, ...], thread_start: Frame | None) -> str:
    """Name the user's line, and the library's if it is a library that decided on the access."""
    own = callers.users_frame(stack) or thread_start
    deciding = (
        frame
        for frame in reversed(stack)
        if not is_standard_library(frame.path)
        and not frame.path.startswith("<")
        and not any(part in frame.path for part in _CARRIERS)
    )
    inner = next(deciding, None)
    if own is None or inner is None or inner == own:
        return short_place(own or inner)
    return f"{short_place(own)}, by way of {short_place(inner)}"
