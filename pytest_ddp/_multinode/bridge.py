"""The process that makes each agent look like a fork server on the controller's machine.

It is not a thread of the controller, where an ordinary test may hold the GIL for any time. It
accepts the agents itself, since a TLS connection cannot be handed to another process.

It also holds the key-value stores at which ranks on several machines meet, since torch's TCPStore
would answer anyone. A rank reaches them by a Unix socket in a private folder, which on an agent's
machine leads into the tunnel.
"""

import os
import socket
import stat
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace

from pytest_ddp._common import linux
from pytest_ddp._multinode.tls import Gate
from pytest_ddp._multinode.tunnel import Tunnel, TunnelLost
from pytest_ddp._protocol.channel import SEND_TIMEOUT, Channel
from pytest_ddp._protocol.cluster import (
    Admit,
    ConnectionFault,
    Credentials,
    DropStore,
    Finish,
    GateClosed,
    OpenRelay,
    OpenStore,
    RelayTo,
    ServeStores,
    StoreAnswer,
    StoreCall,
    StreamData,
    WrongKeySeen,
)
from pytest_ddp._protocol.encoding import Message
from pytest_ddp._protocol.processes import Exited, Start

_TICK = 0.5
_CONNECT_TIMEOUT = 10.0


class Stores:
    """One store for each group of ranks. Each connection makes one call, in a thread of its own."""

    def __init__(self) -> None:
        self._by_name: dict[str, _KeyValueStore] = {}

    def listen(self, listener: socket.socket) -> None:
        """Answer all who connect, from now on."""
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def answer(self, connection: socket.socket) -> None:
        """Answer the call that comes on this connection, and close it."""
        threading.Thread(target=self._answer, args=(Channel(connection),), daemon=True).start()

    def drop(self, name: str) -> None:
        self._by_name.pop(name, None)

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):  # The listener has been shut down.
            while True:
                self.answer(listener.accept()[0])

    def _answer(self, channel: Channel) -> None:
        with closing(channel):
            if isinstance(call := channel.receive_within(SEND_TIMEOUT), StoreCall):
                channel.send(self._by_name.setdefault(call.store, _KeyValueStore()).answer(call))


class _KeyValueStore:
    """The operations of torch's `Store`. A value is text, with one character for each byte."""

    def __init__(self) -> None:
        self._values: dict[str, str] = {}
        self._changed = threading.Condition()

    def answer(self, call: StoreCall) -> StoreAnswer:
        with self._changed:
            try:
                return StoreAnswer(getattr(self, call.operation)(*call.arguments))
            except ValueError as error:
                return StoreAnswer(None, str(error))

    def update(self, values: dict[str, str]) -> None:
        self._values.update(values)
        self._changed.notify_all()

    def wait(self, keys: list[str], seconds: float) -> bool:
        return self._changed.wait_for(lambda: all(key in self._values for key in keys), seconds)

    def get(self, keys: list[str], seconds: float) -> list[str] | None:
        return [self._values[key] for key in keys] if self.wait(keys, seconds) else None

    def add(self, key: str, amount: int) -> int:
        total = int(self._values.get(key, 0)) + amount
        self.update({key: str(total)})
        return total

    def append(self, key: str, value: str) -> None:
        self.update({key: self._values.get(key, "") + value})

    def compare_set(self, key: str, expected: str, desired: str) -> str:
        if self._values.get(key, "") == expected:
            self.update({key: desired})
        return self._values.get(key, expected)

    def delete(self, key: str) -> bool:
        return self._values.pop(key, None) is not None

    def count(self) -> int:
        return len(self._values)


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

    def serve(self, rank: int, tell_controller: Callable[[Message], None]) -> None:
        """Pass traffic on until either side is gone, or the agent has confirmed the run's end."""
        try:
            with suppress(TunnelLost):
                while not self._controller.at_eof and not self._finished:
                    self._pass_traffic_on()
        finally:
            if self._agent.fault:
                tell_controller(ConnectionFault(rank, self._agent.fault))
            self._controller.close()  # This comes first, since closing the tunnel may take a while.
            if not self._finished:
                self._tunnel.close()

    def _pass_traffic_on(self) -> None:
        controller, tunnel = self._controller, self._tunnel
        ready = tunnel.wait([controller.fileno()], _TICK)
        tunnel.forward(ready)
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
        self._names[request.token] = [f"{request.token} {n}" for n in range(request.fd_count)]
        for name in self._names[request.token]:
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
        address = "127.0.0.1", self._port
        try:
            self._tunnel.attach(name, socket.create_connection(address, _CONNECT_TIMEOUT))
        except OSError:
            self._tunnel.send(StreamData(name))


def main(controller_fd: str, *fds: str) -> None:
    """Be the bridge process: admit the agents, run a `Bridge` for each, and hold the stores.

    `fds` has the controller's channel for each agent in turn, and then the listeners.
    """
    linux.die_with_parent()
    controller, stores, sending = Channel.from_fd(int(controller_fd)), Stores(), threading.Lock()

    def tell(message: Message) -> None:
        with sending:
            controller.send(message)

    credentials, order = controller.receive(), controller.receive()
    if not (isinstance(credentials, Credentials) and isinstance(order, Admit)):
        return
    listeners = [socket.socket(fileno=int(fd)) for fd in fds[order.size - 1 :]]
    with closing(Gate(listeners, credentials, order, lambda at: tell(WrongKeySeen(at)))) as gate:
        for joined, agent in gate.agents():
            tell(joined)
            bridge = Bridge(Channel.from_fd(int(fds[joined.hello.rank - 1])), agent, stores)
            threading.Thread(target=bridge.serve, args=(joined.hello.rank, tell)).start()
    tell(GateClosed())
    while (message := controller.receive()) is not None:
        if isinstance(message, ServeStores):
            stores.listen(socket.socket(fileno=controller.fds.popleft()))
        elif isinstance(message, DropStore):
            stores.drop(message.store)
