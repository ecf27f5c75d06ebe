"""How the processes of one launch find process 0."""

import contextlib
import hashlib
import ipaddress
import itertools
import os
import re
import select
import socket
import subprocess
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any

import psutil

from pytest_ddp._config.launch import Launch
from pytest_ddp._process.rendezvous import listen
from pytest_ddp._protocol.channel import Channel
from pytest_ddp._protocol.cluster import Hello, Welcome
from pytest_ddp._protocol.encoding import Message

#: Below the range from which Linux picks the ports of outgoing connections.
_PORTS = range(20000, 32000)
_PORT_TRIES = 8
_RETRY_INTERVAL = 0.05
_ANSWER_TIMEOUT = 10.0
SECRET_VARIABLE = "PYTEST_DDP_SECRET"


class HandshakeError(Exception):
    """The processes of a launch could not join into one run."""

    pass


class Handshake:
    """One process's part in finding the others. All of it must be done within `timeout`."""

    def __init__(self, launch: Launch, timeout: float) -> None:
        self.launch = launch
        self.timeout = timeout
        self._deadline = time.monotonic() + timeout
        identity = f"{launch.job} {launch.size} {os.environ.get(SECRET_VARIABLE, '')}"
        self.token = hashlib.sha256(identity.encode(errors="replace")).hexdigest()
        self.host = _address_of(launch)
        self._accepted: list[Channel] = []

    @property
    def on_loopback(self) -> bool:
        """Whether all processes are on this machine.

        No name is resolved: a host's own name may be loopback there, and not elsewhere.
        """
        return self.launch.on_one_node or _is_loopback(self.host)

    @property
    def time_left(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    def accept_agents(self, welcome: Welcome) -> Iterator[tuple[Hello, Channel]]:
        """As process 0, yield each agent as it arrives, until the time is up."""
        strangers: list[Channel] = []
        with self._listen() as listener:
            while self.time_left:
                poller = select.poll()
                for fd in (listener.fileno(), *(one.fileno() for one in strangers)):
                    poller.register(fd, select.POLLIN)
                ready = {fd for fd, _ in poller.poll(min(self.time_left, 60) * 1000)}
                for channel in [one for one in strangers if one.fileno() in ready]:
                    if (message := _read_some(channel)) is None and not channel.at_eof:
                        continue
                    strangers.remove(channel)
                    if isinstance(message, Hello) and message.token == self.token:
                        channel.send(welcome)
                        yield message, channel
                    else:
                        channel.close()
                if listener.fileno() in ready:
                    strangers.append(channel := _as_channel(listener.accept()[0]))
                    self._accepted.append(channel)

    def close_connections(self) -> None:
        """Close this process's end of every connection that it has accepted."""
        while self._accepted:
            self._accepted.pop().close()

    def connect(self, hello: Hello) -> tuple[Welcome, Channel]:
        """As an agent, try until process 0 answers, and return its answer and the connection."""
        ports = self._published_ports() if self.launch.has_store else itertools.cycle(self._ports())
        for port in ports:
            if port and (found := self._try(port, hello)):
                return found
            if not self.time_left:
                break
            time.sleep(_RETRY_INTERVAL)
        raise HandshakeError(
            f"process {self.launch.rank} did not find process 0 on {self.host} within "
            f"{self.timeout:g} s. All processes must run the same pytest command; if they are "
            "only slow, raise --ddp-node-wait"
        )

    def _try(self, port: int, hello: Hello) -> tuple[Welcome, Channel] | None:
        """Introduce this agent at one port. Return None unless process 0 welcomes it there."""
        host = "127.0.0.1" if self.on_loopback else self.host
        try:
            connection = socket.create_connection((host, port), _ANSWER_TIMEOUT)
        except OSError:
            return None
        channel = _as_channel(connection)
        channel.send(replace(hello, interface=interface_of(channel.own_address)))
        if isinstance(answer := await_message(channel, _ANSWER_TIMEOUT), Welcome):
            return answer, channel
        channel.close()
        return None

    def _listen(self) -> socket.socket:
        """Listen on the first free port of those that the agents will try."""
        for port in [0] if self.launch.has_store else self._ports():
            try:
                listener = listen(port, on_loopback=self.on_loopback)
            except OSError as error:
                problem = f"cannot listen on port {port} ({error.strerror}); export MASTER_PORT"
                continue
            if self.launch.has_store:
                self._store().set(f"pytest-ddp/{self.token}", str(listener.getsockname()[1]))
            return listener
        raise HandshakeError(problem)

    def _ports(self) -> list[int]:
        """Return the launcher's port, or else some that are derived from the job's name."""
        first = int(self.token, 16)
        derived = [_PORTS[(first + step) % len(_PORTS)] for step in range(_PORT_TRIES)]
        return [self.launch.port] if self.launch.port else derived

    def _published_ports(self) -> Iterator[int]:
        """Keep reading the port from torchrun's store, where a stale one may come first."""
        with contextlib.suppress(RuntimeError):  # The store has gone.
            store, key = self._store(), f"pytest-ddp/{self.token}"
            while True:
                yield int(store.get(key)) if store.check([key]) else 0

    def _store(self) -> Any:
        from torch.distributed import TCPStore

        return TCPStore(self.host, self.launch.port, timeout=timedelta(seconds=self.time_left + 1))


def await_message(channel: Channel, timeout: float) -> Message | None:
    """Return the next message; None if the time is up or the other end has closed."""
    deadline = time.monotonic() + timeout
    while not channel.inbox and not channel.at_eof:
        if not channel.is_readable(max(0.0, deadline - time.monotonic())):
            return None
        if (message := _read_some(channel)) is not None:
            return message
    return channel.inbox.popleft() if channel.inbox else None


def interface_of(address: str) -> str:
    """Return the name of the interface with this address; nothing for loopback."""
    plain = address.removeprefix("::ffff:")
    for name, addresses in psutil.net_if_addrs().items():
        if not _is_loopback(plain) and any(one.address == plain for one in addresses):
            return name
    return ""


def _read_some(channel: Channel) -> Message | None:
    try:
        channel.pump()
    except Exception:  # Whoever this is, it is no pytest-ddp of this release.
        channel.at_eof = True
    return channel.inbox.popleft() if channel.inbox else None


def _as_channel(connection: socket.socket) -> Channel:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Channel(connection)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _address_of(launch: Launch) -> str:
    """Return the address of process 0. Slurm's names for its nodes need not be host names."""
    if not launch.host:
        raise HandshakeError(
            f"{launch.launcher} does not say where process 0 runs; export MASTER_ADDR to all "
            "processes, as with mpirun -x MASTER_ADDR=HOST"
        )
    if launch.is_slurm_name:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["scontrol", "show", "node", "--", launch.host]
            shown = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
            if found := re.search(r"NodeAddr=(\S+)", shown.stdout):
                return found[1]
    return launch.host
