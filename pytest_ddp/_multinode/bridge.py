"""The process that makes each agent look like a fork server on the controller's machine.

It is not a thread of the controller, where an ordinary test may hold the GIL for any time.
"""

import contextlib
import os
import socket
import stat
import threading
from dataclasses import replace

from pytest_ddp._common import linux
from pytest_ddp._multinode.tunnel import Tunnel, TunnelLost
from pytest_ddp._protocol.channel import Channel, NetworkChannel
from pytest_ddp._protocol.cluster import Finish, OpenRelay, RelayTo, StreamData
from pytest_ddp._protocol.encoding import Message
from pytest_ddp._protocol.processes import Exited, Start

_TICK = 0.5
_CONNECT_TIMEOUT = 10.0


class Bridge:
    """Joins the controller to one agent.

    A child's descriptor number n goes by the name "token n" in the tunnel.
    """

    def __init__(self, controller: Channel, tunnel: Tunnel) -> None:
        self._controller = controller
        self._tunnel = tunnel
        self._files: dict[str, int] = {}
        self._names: dict[str, list[str]] = {}
        self._port = 0
        self._finished = False

    def serve(self) -> None:
        """Pass traffic on until either side is gone, or the agent has confirmed the run's end."""
        try:
            with contextlib.suppress(TunnelLost):
                while not self._controller.at_eof and not self._finished:
                    self._pass_traffic_on()
        finally:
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


def main(*fds: str) -> None:
    """Run a bridge for each pair of descriptors: to the controller, and to an agent."""
    linux.die_with_parent()
    for controller, agent in zip(fds[::2], fds[1::2], strict=True):
        tunnel = Tunnel(NetworkChannel.from_fd(int(agent)))
        threading.Thread(target=Bridge(Channel.from_fd(int(controller)), tunnel).serve).start()
