"""Giving a process the host name of its virtual node. Every node's name leads to loopback.

The node's files are the work of `_sandbox/node_disk.py`.
"""

import functools
import os as real_os
import platform
import socket
import sys
from collections.abc import Callable
from typing import Any

from pytest_ddp._common import descendants
from pytest_ddp._common.modules import after_import
from pytest_ddp._common.unpatched import os

_LOOPBACK = "127.0.0.1"
#: This node's name, and then those of all nodes.
_names: list[str] = []


def start(own: str, *names: str) -> None:
    """Give this process and its children a node's name. A fork may call it again."""
    _names[:] = [own, *names]
    descendants.carry(start, *_names)
    _install()


@functools.cache
def _install() -> None:
    describe = platform.uname

    def uname() -> Any:
        system, _, *others = os.uname()
        return os.uname_result((system, _names[0], *others))

    def platform_uname() -> platform.uname_result:
        real = describe()
        return platform.uname_result(
            real.system, _names[0], real.release, real.version, real.machine
        )

    real_os.uname, platform.uname = uname, platform_uname
    socket.gethostname = lambda: _names[0]
    for name in ("getaddrinfo", "gethostbyname"):
        setattr(socket, name, _to_loopback(getattr(socket, name), 0, "host"))
    for name in ("gethostbyaddr", "gethostbyname_ex"):
        setattr(socket, name, _with_entries(getattr(socket, name)))
    for name in ("bind", "connect", "connect_ex", "sendto"):
        setattr(socket.socket, name, _to_loopback(getattr(socket.socket, name), -1))
    after_import("torch", _wrap_store)


def _wrap_store() -> None:
    """torch's store looks its host up in native code, which would ask a name server."""
    store = sys.modules["torch"].distributed.TCPStore
    store.__init__ = _to_loopback(store.__init__, 1, "host_name")


def _is_node(host: object) -> bool:
    return (host.decode(errors="replace") if isinstance(host, bytes) else host) in _names


def _resolved(host: Any) -> Any:
    """Put loopback in the place of a node's name, also in a socket's address."""
    if isinstance(host, tuple) and host:
        return (_resolved(host[0]), *host[1:])
    return _LOOPBACK if _is_node(host) else host


def _to_loopback(call: Callable[..., Any], position: int, keyword: str = "") -> Callable[..., Any]:
    """Wrap a function whose argument at this position, or of this name, is a host or an address."""

    @functools.wraps(call)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        given = list(args)
        if keyword in kwargs:
            kwargs[keyword] = _resolved(kwargs[keyword])
        elif given[position:]:
            given[position] = _resolved(given[position])
        return call(*given, **kwargs)

    return wrapper


def _with_entries(look_up: Callable[[str], Any]) -> Callable[[str], Any]:
    @functools.wraps(look_up)
    def wrapper(host: str) -> Any:
        return (host, [], [_LOOPBACK]) if _is_node(host) else look_up(host)

    return wrapper
