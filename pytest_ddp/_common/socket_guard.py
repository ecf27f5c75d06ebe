"""Keeping Python's sockets from hosts beyond loopback.

An old release's processes get a copy of this file, so it must import the standard library only.
"""

import errno
import ipaddress
import socket
import sys
from collections.abc import Callable
from typing import Any

_SENDING_EVENTS = ("socket.connect", "socket.sendto", "socket.sendmsg")
_RESOLVING_EVENTS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")
#: Servers pass these through name look-ups, and they need no name server.
_WILDCARDS = ("", "0.0.0.0", "::")


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or "localhost", without looking it up."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def outside_host(event: str, arguments: tuple[Any, ...]) -> str | None:
    """Return the host beyond loopback that an audited call would contact or look up, or None."""
    if event in _SENDING_EVENTS:
        is_internet = arguments[0].family in (socket.AF_INET, socket.AF_INET6)
        host = arguments[1][0] if is_internet and isinstance(arguments[1], tuple) else None
    elif event in _RESOLVING_EVENTS:
        host = arguments[0]
    else:
        host = arguments[0][0] if event == "socket.getnameinfo" else None
    if isinstance(host, bytes | bytearray):
        host = host.decode(errors="replace")
    is_wildcard = host in _WILDCARDS and event in _RESOLVING_EVENTS[:2]
    return None if host is None or is_wildcard or is_loopback(str(host)) else str(host)


def guard_sockets(objection: Callable[[str, bool], str]) -> None:
    """From now on, refuse a host beyond loopback if `objection` returns a reason for that.

    It is given the host, and whether the call would only look it up.
    """

    def check(event: str, arguments: tuple[Any, ...]) -> None:
        if not event.startswith("socket.") or (host := outside_host(event, arguments)) is None:
            return
        is_look_up = event not in _SENDING_EVENTS
        if reason := objection(host, is_look_up):
            if is_look_up:
                raise socket.gaierror(socket.EAI_NONAME, reason)
            raise ConnectionRefusedError(errno.ECONNREFUSED, reason)

    def guarded_method(name: str) -> Callable[..., Any]:
        # `connect`, `connect_ex` and `sendto` resolve a host name before they raise their audit
        # event, so the hook alone would let that look-up out.
        unguarded = getattr(socket.socket, name)

        def method(self: socket.socket, *arguments: Any) -> Any:
            check("socket.connect", (self, arguments[-1] if arguments else None))
            return unguarded(self, *arguments)

        return method

    sys.addaudithook(check)
    for name in ("connect", "connect_ex", "sendto"):
        setattr(socket.socket, name, guarded_method(name))
