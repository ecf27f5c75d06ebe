"""A launched process other than the first. It supervises one rank, as process 0 directs."""

import itertools
import os
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from pytest_ddp._common.environment import rank_environ
from pytest_ddp._multinode.handshake import await_message
from pytest_ddp._multinode.tunnel import Tunnel, TunnelLost
from pytest_ddp._process.client import Child
from pytest_ddp._process.sources import Source
from pytest_ddp._protocol.channel import Channel
from pytest_ddp._protocol.cluster import Finish, Heartbeat, OpenRelay, StreamData
from pytest_ddp._protocol.encoding import Message
from pytest_ddp._protocol.processes import Exited, Signal, Start
from pytest_ddp._protocol.streams import RankFds, Stream

_TICK = 0.02
_IDLE_TICK = 0.5
_LINGER = 30.0
#: Among a rank's descriptors, which stdout and stderr lead.
_SOCKETS = [2 + RankFds._fields.index(name) for name in ("requests", "interrupts")]


@dataclass(frozen=True)
class _Rank:
    child: Child
    files: dict[str, Stream]


class Agent:
    def __init__(self, source: Source, rank: int, relay: socket.socket) -> None:
        self._source = source
        self._rank = rank
        self._relay = relay
        self._ranks: dict[str, _Rank] = {}
        self._dials = itertools.count()

    def serve(self, channel: Channel, patience: float) -> int:
        """Returns the run's exit code. Process 0 may need `patience` for the others to come."""
        if not isinstance(await_message(channel, patience), Heartbeat):
            raise TunnelLost("it closed the connection, or never began")
        self._tunnel = tunnel = Tunnel(channel)
        try:
            while True:
                for message in self._turn():
                    if isinstance(message, Finish):
                        self._outlast(message)
                        return message.code
                    self._obey(message)
        finally:
            tunnel.close()

    def _outlast(self, finish: Finish) -> None:
        """Wait a while for process 0 to exit first."""
        self._tunnel.send(finish)
        deadline = time.monotonic() + _LINGER
        with suppress(TunnelLost):
            while time.monotonic() < deadline:
                list(self._tunnel.receive(self._tunnel.wait([], _IDLE_TICK)))

    def _turn(self) -> Iterable[Message]:
        tunnel, server = self._tunnel, self._source.server
        others = server.channel.fileno(), self._relay.fileno()
        ready = tunnel.wait(others, _TICK if self._ranks else _IDLE_TICK)
        if not server.check():
            raise TunnelLost("the fork server of this process's rank was killed")
        for name in tunnel.readable(ready):
            tunnel.forward(name, first=self._send_files)  # What a rank wrote before it spoke.
        if not tunnel.congested:
            self._send_files()
        for token in [token for token, rank in self._ranks.items() if rank.child.code is not None]:
            self._report_exit(token)
        if self._relay.fileno() in ready:
            self._dial()
        return tunnel.receive(ready)

    def _obey(self, message: Message) -> None:
        if isinstance(message, Start):
            self._start(message)
        elif isinstance(message, Signal) and message.token in self._ranks:
            self._source.server.signal(
                self._ranks[message.token].child, message.number, message.after
            )

    def _start(self, request: Start) -> None:
        source, files, fds = self._source, {}, []
        for number in range(request.fd_count):
            name = f"{request.token} {number}"
            if number in _SOCKETS:
                ours, theirs = socket.socketpair()
                self._tunnel.attach(name, ours)
                fds.append(theirs.detach())
            else:
                files[name] = Stream()
                fds.append(os.dup(files[name].fd))
        environ = rank_environ(source.environ or {}, request.environ, self._rank)
        child = source.server.start(source.command, environ, source.cwd, fds)
        self._ranks[request.token] = _Rank(child, files)
        for fd in fds:
            os.close(fd)

    def _send_files(self) -> None:
        for rank in self._ranks.values():
            for name, stream in rank.files.items():
                for chunk in stream.chunks():
                    self._tunnel.send(StreamData(name, chunk))

    def _report_exit(self, token: str) -> None:
        self._send_files()
        rank = self._ranks.pop(token)
        for number in _SOCKETS:
            self._tunnel.drain(f"{token} {number}")
        for stream in rank.files.values():
            stream.close()
        assert rank.child.code is not None
        self._tunnel.send(Exited(token, rank.child.code))

    def _dial(self) -> None:
        name, connection = f"relay {next(self._dials)}", self._relay.accept()[0]
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._tunnel.send(OpenRelay(name))
        self._tunnel.attach(name, connection)
