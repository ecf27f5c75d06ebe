"""A launched process other than the first. It supervises one rank, as process 0 directs."""

import itertools
import os
import signal
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from pytest_ddp._common.environment import rank_environ
from pytest_ddp._multinode.mpi import finalize_mpi
from pytest_ddp._multinode.tunnel import Tunnel, TunnelLost
from pytest_ddp._process.client import Child, ForkServerClient
from pytest_ddp._process.sources import Sources
from pytest_ddp._protocol.channel import Channel, RankFds, Stream
from pytest_ddp._protocol.cluster import Finish, Heartbeat, OpenRelay, OpenStore, StreamData
from pytest_ddp._protocol.encoding import Message
from pytest_ddp._protocol.processes import Exited, Signal, Start

_TICK = 0.02
_IDLE_TICK = 0.5
_EXIT_WAIT = 30.0
#: Among a rank's descriptors, which stdout and stderr lead.
_SOCKETS = [2 + RankFds._fields.index(name) for name in ("requests", "interrupts")]


@dataclass(frozen=True)
class _RunningRank:
    """A rank's process, and the files whose contents are sent to process 0."""

    server: ForkServerClient
    child: Child
    files: dict[str, Stream]


class Agent:
    """Starts and signals ranks on this machine, and carries their traffic to process 0."""

    def __init__(
        self, sources: Sources, rank: int, relay: socket.socket, stores: socket.socket
    ) -> None:
        """`relay` listens for wandb clients, and `stores` for the calls of ranks to their store."""
        self._sources = sources
        self._main_server = sources.best().server
        #: The requests that wait for a template, with the descriptors that their ranks will get.
        self._waiting: dict[str, tuple[Start, dict[str, Stream], list[int]]] = {}
        self._rank = rank
        self._relay = relay
        self._stores = stores
        self._ranks: dict[str, _RunningRank] = {}
        self._connection_numbers = itertools.count()

    def serve(self, channel: Channel, timeout: float) -> int:
        """Work until the run ends, and return its exit code. Process 0 has `timeout` to begin."""
        if not isinstance(channel.receive_within(timeout), Heartbeat):
            raise TunnelLost(channel.fault or "it closed the connection, or never began")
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
        self._tunnel.stop_sending()
        finalize_mpi()  # Process 0 cannot exit before this, if it has begun to use MPI.
        deadline = time.monotonic() + _EXIT_WAIT
        with suppress(TunnelLost):
            while time.monotonic() < deadline:
                list(self._tunnel.receive(self._tunnel.wait([], _IDLE_TICK)))

    def _pass_traffic_on(self) -> Iterable[Message]:
        """Send on what the ranks have written, and return what has come from process 0."""
        tunnel = self._tunnel
        servers = {self._main_server, *(rank.server for rank in self._ranks.values())}
        others = [server.channel.fileno() for server in servers]
        others += self._relay.fileno(), self._stores.fileno()
        ready = tunnel.wait(others, _TICK if self._ranks or self._waiting else _IDLE_TICK)
        if not all(server.check() for server in servers):
            raise TunnelLost("the fork server of this process's rank was killed")
        self._start_waiting()
        for name in tunnel.readable(ready):
            tunnel.forward(name, first=self._send_files)  # What a rank wrote before it spoke.
        if not tunnel.congested:
            self._send_files()
        for token in [token for token, rank in self._ranks.items() if rank.child.code is not None]:
            self._report_exit(token)
        if self._relay.fileno() in ready:
            self._open_relay()
        if self._stores.fileno() in ready:
            self._open_store()
        return tunnel.receive(ready)

    def _carry_out(self, message: Message) -> None:
        if isinstance(message, Start):
            self._waiting[message.token] = (message, *self._open_descriptors(message))
            self._start_waiting()
        elif isinstance(message, Signal) and (rank := self._ranks.get(message.token)):
            rank.server.signal(rank.child, message.number, message.after)
        elif isinstance(message, Signal) and message.number == signal.SIGKILL:
            self._give_up(message.token)

    def _give_up(self, token: str) -> None:
        """Count a rank that still waits for its template as killed."""
        if token in self._waiting:
            _, files, fds = self._waiting.pop(token)
            child = Child(token, code=-signal.SIGKILL)
            self._ranks[token] = _RunningRank(self._main_server, child, files)
            _close_all(fds)

    def _open_descriptors(self, request: Start) -> tuple[dict[str, Stream], list[int]]:
        """Make the local sockets and files that stand for the controller's."""
        files, fds = {}, []
        for number in range(request.fd_count):
            name = f"{request.token} {number}"
            if number in _SOCKETS:
                ours, theirs = socket.socketpair()
                self._tunnel.attach(name, ours)
                fds.append(theirs.detach())
            else:
                files[name] = Stream()
                fds.append(os.dup(files[name].fd))
        return files, fds

    def _start_waiting(self) -> None:
        """Start each rank whose source is ready. Waiting for one would stop the heartbeats."""
        for token, (request, files, fds) in list(self._waiting.items()):
            if self._sources.prepare(self._rank, request.environ):
                source = self._sources.for_rank(self._rank, request.environ)
                environ = rank_environ(source.environ or {}, request.environ, self._rank)
                child = source.server.start(source.command, environ, source.cwd, fds)
                self._ranks[token] = _RunningRank(source.server, child, files)
                del self._waiting[token]
                _close_all(fds)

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
        name, connection = f"relay {next(self._connection_numbers)}", self._relay.accept()[0]
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._tunnel.send(OpenRelay(name))
        self._tunnel.attach(name, connection)

    def _open_store(self) -> None:
        """Accept a rank's connection, and join it to the stores in process 0's bridge."""
        name = f"store {next(self._connection_numbers)}"
        self._tunnel.send(OpenStore(name))
        self._tunnel.attach(name, self._stores.accept()[0])


def _close_all(fds: list[int]) -> None:
    for fd in fds:
        os.close(fd)
