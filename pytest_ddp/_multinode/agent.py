"""A launched process other than the first. It supervises one rank, as process 0 directs."""

import faulthandler
import itertools
import os
import signal
import socket
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from pytest_ddp._common.environment import rank_environ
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
#: The positions of the sockets among a rank's descriptors, which begin with stdout and stderr.
_SOCKETS = [2 + RankFds._fields.index(name) for name in ("requests", "interrupts")]
#: How long process 0 may take over its exit handlers, after which it finalizes too.
_FINALIZE_TIMEOUT = 600.0


@dataclass
class _SupervisedRank:
    """A rank that process 0 has asked for. It has no `child` while it waits for its template."""

    request: Start
    server: ForkServerClient
    child: Child | None = None
    #: The files whose contents are sent to process 0.
    files: dict[str, Stream] = field(default_factory=dict)
    #: The descriptors that the rank will get.
    fds: list[int] = field(default_factory=list)

    def begin(self, server: ForkServerClient, child: Child) -> None:
        self.server, self.child = server, child
        for fd in self.fds:
            os.close(fd)


class Agent:
    """Starts and signals ranks on this machine, and carries their traffic to process 0."""

    def __init__(
        self, sources: Sources, rank: int, relay: socket.socket, stores: socket.socket
    ) -> None:
        """`relay` listens for wandb clients, and `stores` for the calls of ranks to their store."""
        self._sources = sources
        self._main_server = sources.best().server
        self._rank = rank
        self._listeners = [(relay, OpenRelay), (stores, OpenStore)]
        self._ranks: dict[str, _SupervisedRank] = {}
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
        _finalize_mpi()  # Process 0 cannot exit before this, if it has begun to use MPI.
        deadline = time.monotonic() + _EXIT_WAIT
        with suppress(TunnelLost):
            while time.monotonic() < deadline:
                list(self._tunnel.receive(self._tunnel.wait([], _IDLE_TICK)))

    def _pass_traffic_on(self) -> Iterable[Message]:
        """Send on what the ranks have written, and return what has come from process 0."""
        tunnel = self._tunnel
        servers = {self._main_server, *(rank.server for rank in self._ranks.values())}
        others = [server.channel.fileno() for server in servers]
        others += [listener.fileno() for listener, _ in self._listeners]
        ready = tunnel.wait(others, _TICK if self._ranks else _IDLE_TICK)
        if not all(server.check() for server in servers):
            raise TunnelLost("the fork server of this process's rank was killed")
        self._start_waiting()
        tunnel.forward(ready, first=self._send_files)  # What a rank wrote before it spoke.
        if not tunnel.congested:
            self._send_files()
        for token, rank in list(self._ranks.items()):
            if rank.child and rank.child.code is not None:
                self._report_exit(token, rank.child.code)
        for listener, announcement in self._listeners:
            if listener.fileno() in ready:
                name = f"connection {next(self._connection_numbers)}"
                tunnel.send(announcement(name))
                tunnel.attach(name, listener.accept()[0])
        return tunnel.receive(ready)

    def _carry_out(self, message: Message) -> None:
        if isinstance(message, Start):
            self._add_rank(message)
            self._start_waiting()
        elif isinstance(message, Signal) and (rank := self._ranks.get(message.token)):
            if rank.child:
                rank.server.signal(rank.child, message.number, message.after)
            elif message.number == signal.SIGKILL:
                rank.begin(rank.server, Child(message.token, code=-signal.SIGKILL))

    def _add_rank(self, request: Start) -> None:
        """Make the local sockets and files that stand for the controller's."""
        rank = self._ranks[request.token] = _SupervisedRank(request, self._main_server)
        for number in range(request.fd_count):
            name = f"{request.token} {number}"
            if number in _SOCKETS:
                ours, theirs = socket.socketpair()
                self._tunnel.attach(name, ours)
                rank.fds.append(theirs.detach())
            else:
                rank.files[name] = Stream()
                rank.fds.append(os.dup(rank.files[name].fd))

    def _start_waiting(self) -> None:
        """Start each rank whose source is ready. Waiting for one would stop the heartbeats."""
        for rank in self._ranks.values():
            asked = rank.request.environ
            if rank.child is None and self._sources.prepare(self._rank, asked):
                source = self._sources.for_rank(self._rank, asked)
                environ = rank_environ(source.environ or {}, asked, self._rank)
                child = source.server.start(source.command, environ, source.cwd, rank.fds)
                rank.begin(source.server, child)

    def _report_exit(self, token: str, code: int) -> None:
        """Send all that an ended rank has written, and then its exit code."""
        self._send_files()
        for number in _SOCKETS:
            self._tunnel.drain(f"{token} {number}")
        for stream in self._ranks.pop(token).files.values():
            stream.close()
        self._tunnel.send(Exited(token, code))

    def _send_files(self) -> None:
        for rank in self._ranks.values():
            for name, stream in rank.files.items():
                for chunk in stream.chunks():
                    self._tunnel.send(StreamData(name, chunk))


def _finalize_mpi() -> None:
    """Call `MPI_Finalize` if it is due. It returns once all processes have called it.

    mpi4py would do so as the interpreter exits, but an agent leaves by `os._exit`, and the launcher
    fails a run in which a process has not finalized.
    """
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized():
        return
    # The call may hold the GIL, which faulthandler's watchdog does not need to end the process.
    faulthandler.dump_traceback_later(_FINALIZE_TIMEOUT, exit=True, file=2)
    try:
        mpi.Finalize()
    finally:
        faulthandler.cancel_dump_traceback_later()
