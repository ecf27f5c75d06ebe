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
_EXIT_WAIT = 30.0
#: Among a rank's descriptors, which stdout and stderr lead.
_SOCKETS = [2 + RankFds._fields.index(name) for name in ("requests", "interrupts")]


@dataclass(frozen=True)
class _RunningRank:
    """A rank's process, and the files whose contents are sent to process 0."""

    child: Child
    files: dict[str, Stream]


class Agent:
    """Starts and signals ranks on this machine, and carries their traffic to process 0."""

    def __init__(self, source: Source, rank: int, relay: socket.socket) -> None:
        self._source = source
        self._rank = rank
        self._relay = relay
        self._ranks: dict[str, _RunningRank] = {}
        self._relay_numbers = itertools.count()

    def serve(self, channel: Channel, timeout: float) -> int:
        """Work until the run ends, and return its exit code. Process 0 has `timeout` to begin."""
        if not isinstance(await_message(channel, timeout), Heartbeat):
            raise TunnelLost("it closed the connection, or never began")
        self._tunnel = tunnel = Tunnel(channel)
        try:
            while True:
                for message in self._pass_traffic_on():
                    if isinstance(message, Finish):
                        self._await_exit_of_process_0(message)
                        return message.code
                    self._carry_out(message)
        finally:
            tunnel.close()

    def _await_exit_of_process_0(self, finish: Finish) -> None:
        """Confirm the end, and wait: a launcher may kill process 0 once an agent exits."""
        self._tunnel.send(finish)
        deadline = time.monotonic() + _EXIT_WAIT
        with suppress(TunnelLost):
            while time.monotonic() < deadline:
                list(self._tunnel.receive(self._tunnel.wait([], _IDLE_TICK)))

    def _pass_traffic_on(self) -> Iterable[Message]:
        """Send on what the ranks have written, and return what has come from process 0."""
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
            self._open_relay()
        return tunnel.receive(ready)

    def _carry_out(self, message: Message) -> None:
        if isinstance(message, Start):
            self._start(message)
        elif isinstance(message, Signal) and message.token in self._ranks:
            self._source.server.signal(
                self._ranks[message.token].child, message.number, message.after
            )

    def _start(self, request: Start) -> None:
        """Start a rank, with local sockets and files that stand for the controller's."""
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
        self._ranks[request.token] = _RunningRank(child, files)
        for fd in fds:
            os.close(fd)

    def _send_files(self) -> None:
        for rank in self._ranks.values():
            for name, stream in rank.files.items():
                for chunk in stream.chunks():
                    self._tunnel.send(StreamData(name, chunk))

    def _report_exit(self, token: str) -> None:
        """Send all that an ended rank has written, and then its exit code."""
        self._send_files()
        rank = self._ranks.pop(token)
        for number in _SOCKETS:
            self._tunnel.drain(f"{token} {number}")
        for stream in rank.files.values():
            stream.close()
        assert rank.child.code is not None
        self._tunnel.send(Exited(token, rank.child.code))

    def _open_relay(self) -> None:
        """Accept a wandb client's connection, and join it to the controller's server."""
        name, connection = f"relay {next(self._relay_numbers)}", self._relay.accept()[0]
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._tunnel.send(OpenRelay(name))
        self._tunnel.attach(name, connection)
