"""The process that makes each agent look like a fork server on the controller's machine.

It is not a thread of the controller, where an ordinary test may hold the GIL for any time. It
accepts the agents itself, since a TLS connection cannot be handed to another process.
"""

import contextlib
import os
import socket
import stat
import threading
from collections.abc import Callable
from dataclasses import replace

from pytest_ddp._common import linux
from pytest_ddp._multinode.gate import Gate
from pytest_ddp._multinode.stores import Stores
from pytest_ddp._multinode.tunnel import Tunnel, TunnelLost
from pytest_ddp._protocol.channel import Channel
from pytest_ddp._protocol.cluster import (
    Admit,
    ConnectionFault,
    Credentials,
    DropStore,
    Finish,
    GateClosed,
    Joined,
    OpenRelay,
    OpenStore,
    RelayTo,
    ServeStores,
    StreamData,
    WrongKeySeen,
)
from pytest_ddp._protocol.encoding import Message
from pytest_ddp._protocol.processes import Exited, Start

_TICK = 0.5
_CONNECT_TIMEOUT = 10.0


class Bridge:
    """Joins the controller to one agent.

    A child's descriptor number n goes by the name "token n" in the tunnel.
    """

    def __init__(self, controller: Channel, agent: Channel, stores: Stores) -> None:
        self._controller = controller
        self._agent = agent
        self._tunnel = Tunnel(agent)
        self._stores = stores
        self._files: dict[str, int] = {}
        self._names: dict[str, list[str]] = {}
        self._port = 0
        self._finished = False

    def serve(self, on_fault: Callable[[str], None]) -> None:
        """Pass traffic on until either side is gone, or the agent has confirmed the run's end."""
        try:
            with contextlib.suppress(TunnelLost):
                while not self._controller.at_eof and not self._finished:
                    self._pass_traffic_on()
        finally:
            if self._agent.fault:
                on_fault(self._agent.fault)
            self._controller.close()  # This comes first, since closing the tunnel may take a while.
            if not self._finished:
                self._tunnel.close()

    def _pass_traffic_on(self) -> None:
        controller, tunnel = self._controller, self._tunnel
        ready = tunnel.wait([controller.fileno()], _TICK)
        for name in tunnel.readable(ready):
            tunnel.forward(name)
        if controller.fileno() in ready:
            controller.pump()
        while controller.inbox:
            self._from_controller(controller.inbox.popleft())
        for message in tunnel.receive(ready):
            self._from_agent(message)

    def _from_controller(self, message: Message) -> None:
        if isinstance(message, RelayTo):
            self._port = message.port
            return
        if isinstance(message, Start):
            self._take_descriptors(message)
            message = replace(message, argv=None)
        self._tunnel.send(message)

    def _take_descriptors(self, request: Start) -> None:
        """Keep the descriptors that the controller meant for a rank, to fill them from afar."""
        names = self._names[request.token] = [
            f"{request.token} {n}" for n in range(request.fd_count)
        ]
        for name in names:
            fd = self._controller.fds.popleft()
            if stat.S_ISSOCK(os.fstat(fd).st_mode):
                self._tunnel.attach(name, socket.socket(fileno=fd))
            else:
                self._files[name] = fd

    def _from_agent(self, message: Message) -> None:
        if isinstance(message, StreamData) and message.name in self._files:
            os.write(self._files[message.name], message.payload)
        elif isinstance(message, Finish):
            # The agent has the exit code, and stays while the controller holds its connection.
            self._finished = self._controller.send(message, [self._tunnel.fileno()])
        elif isinstance(message, OpenRelay):
            self._open_relay(message.name)
        elif isinstance(message, OpenStore):
            ours, theirs = socket.socketpair()
            self._tunnel.attach(message.name, ours)
            self._stores.answer(theirs)
        elif isinstance(message, Exited):
            for name in self._names.pop(message.token):
                self._tunnel.detach(name)
                if name in self._files:
                    os.close(self._files.pop(name))
            self._controller.send(message)

    def _open_relay(self, name: str) -> None:
        """Connect to the test's `wandb_server`, or tell the agent that the connection closed."""
        with contextlib.suppress(OSError):
            connection = socket.create_connection(("127.0.0.1", self._port), _CONNECT_TIMEOUT)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._tunnel.attach(name, connection)
            return
        self._tunnel.send(StreamData(name))


class _BridgeProcess:
    """Admits the agents, runs a `Bridge` for each, and holds the stores."""

    def __init__(self, controller: Channel) -> None:
        self._controller = controller
        self._sending = threading.Lock()
        self._stores = Stores()

    def admit(self, fds: list[int]) -> None:
        """`fds` has the controller's channel for each agent in turn, and then the listeners."""
        credentials, order = self._controller.receive(), self._controller.receive()
        if not (isinstance(credentials, Credentials) and isinstance(order, Admit)):
            return
        listeners = [socket.socket(fileno=fd) for fd in fds[order.size - 1 :]]
        gate = Gate(listeners, credentials, order, lambda peer: self._tell(WrongKeySeen(peer)))
        with contextlib.closing(gate):
            for joined, agent in gate.agents():
                self._start_bridge(joined, Channel.from_fd(fds[joined.hello.rank - 1]), agent)
        self._tell(GateClosed())

    def serve_stores(self) -> None:
        """Carry out the controller's orders about the stores, for as long as it lives."""
        while (message := self._controller.receive()) is not None:
            if isinstance(message, ServeStores):
                self._stores.listen(socket.socket(fileno=self._controller.fds.popleft()))
            elif isinstance(message, DropStore):
                self._stores.drop(message.store)

    def _start_bridge(self, joined: Joined, controller: Channel, agent: Channel) -> None:
        def report(fault: str) -> None:
            self._tell(ConnectionFault(joined.hello.rank, fault))

        self._tell(joined)
        bridge = Bridge(controller, agent, self._stores)
        threading.Thread(target=bridge.serve, args=(report,)).start()

    def _tell(self, message: Message) -> None:
        with self._sending:
            self._controller.send(message)


def main(controller: str, *fds: str) -> None:
    """Be the bridge process, given the descriptor of its channel and those that `admit` takes."""
    linux.die_with_parent()
    process = _BridgeProcess(Channel.from_fd(int(controller)))
    process.admit(list(map(int, fds)))
    process.serve_stores()
