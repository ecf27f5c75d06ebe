"""How the processes of one launch find process 0."""

import hashlib
import ipaddress
import itertools
import os
import re
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

import psutil

from pytest_ddp._config.launch import Launch
from pytest_ddp._multinode.gate import Gate
from pytest_ddp._multinode.proofs import PROOF_TIMEOUT, Secret, prove_as_agent
from pytest_ddp._process.rendezvous import listen
from pytest_ddp._protocol.channel import Channel, NetworkChannel
from pytest_ddp._protocol.cluster import Hello, JoinRefused, Ready, Welcome
from pytest_ddp._protocol.encoding import Message

#: Below the range from which Linux picks the ports of outgoing connections.
_PORTS = range(20000, 32000)
_PORT_TRIES = 8
_RETRY_INTERVAL = 0.05
_CONNECT_TIMEOUT = 10.0
_MESSAGE_TIMEOUT = 30.0
_LONGEST_POLL = 60.0
SECRET_VARIABLE = "PYTEST_DDP_SECRET"


class HandshakeError(Exception):
    """The processes of a launch could not join into one run."""


class Handshake:
    """One process's part in finding the others. All of it must be done within `timeout`."""

    def __init__(self, launch: Launch, timeout: float) -> None:
        self.launch = launch
        self.timeout = timeout
        self._deadline = time.monotonic() + timeout
        identity = f"{launch.job} {launch.size}".encode(errors="replace")
        #: Gives the ports and the key in torchrun's store, so the secret has no part in it.
        self._public_name = hashlib.sha256(identity).hexdigest()
        self._secret = Secret(os.fsencode(os.environ.get(SECRET_VARIABLE, "")), self._public_name)
        self._met_stranger = False
        self.host = _address_of(launch)

    @property
    def on_loopback(self) -> bool:
        """Whether all processes are on this machine.

        No name is resolved: a host's own name may be loopback there, and not elsewhere.
        """
        return self.launch.on_one_node or _is_loopback(self.host)

    @property
    def time_left(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    def accept_agents(self, welcome: Welcome) -> Iterator[tuple[Hello, Ready, Channel]]:
        """As process 0, yield each agent as it joins, until all have or the time is up.

        The caller owns the channels that it is given.
        """
        awaited = set(range(1, self.launch.size))
        with (
            self._listen() as listener,
            closing(Gate(listener, self._secret, len(awaited))) as gate,
        ):
            while awaited and self.time_left:
                connection = gate.admit(self.time_left)
                self._met_stranger |= gate.saw_wrong_proof
                if connection and (joined := self._join(connection, welcome, awaited)):
                    awaited.remove(joined[0].rank)
                    yield joined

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
            f"only slow, raise --ddp-node-wait{self.advice_on_secret}"
        )

    @property
    def advice_on_secret(self) -> str:
        """What to add to an error if a peer has failed to prove itself; otherwise nothing."""
        if not self._met_stranger:
            return ""
        return (
            ". A peer did not prove that it belongs to this launch; give all processes the same "
            f"{SECRET_VARIABLE}, and a port that nothing else uses"
        )

    def _join(
        self, connection: socket.socket, welcome: Welcome, awaited: set[int]
    ) -> tuple[Hello, Ready, Channel] | None:
        """Let a peer that has proved itself join as one of the `awaited` ranks, or close it."""
        channel = NetworkChannel(connection)
        hello = await_message(channel, min(self.time_left, _MESSAGE_TIMEOUT))
        if isinstance(hello, Hello) and type(hello.rank) is int:
            if hello.rank in awaited:
                channel.send(welcome)
                ready = await_message(channel, min(self.time_left, _MESSAGE_TIMEOUT))
                if isinstance(ready, Ready):
                    return hello, ready, channel
            else:
                channel.send(JoinRefused(self._why_refused(hello.rank)))
        channel.close()
        return None

    def _why_refused(self, rank: int) -> str:
        if 0 < rank < self.launch.size:
            return f"process {rank} has already joined"
        return f"it waits for processes 1 to {self.launch.size - 1}, not for {rank}"

    def _try(self, port: int, hello: Hello) -> tuple[Welcome, Channel] | None:
        """Introduce this agent at one port. Return None unless process 0 welcomes it there."""
        if (channel := self._reach(port)) is None:
            return None
        channel.send(replace(hello, interface=interface_of(channel.own_address)))
        if isinstance(answer := await_message(channel, _MESSAGE_TIMEOUT), Welcome):
            return answer, channel
        channel.close()
        if isinstance(answer, JoinRefused):
            raise HandshakeError(
                f"process 0 refused this process, since {answer.reason}; give each process a rank "
                "of its own, and each launch a MASTER_PORT of its own"
            )
        return None

    def _reach(self, port: int) -> Channel | None:
        """Connect to one port. Return None unless the listener proves that it is process 0."""
        host = "127.0.0.1" if self.on_loopback else self.host
        try:
            connection = socket.create_connection((host, port), _CONNECT_TIMEOUT)
        except OSError:
            return None
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if prove_as_agent(connection, self._secret, min(self.time_left, PROOF_TIMEOUT)):
            return NetworkChannel(connection)
        self._met_stranger |= self.time_left > 0
        connection.close()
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
                self._store().set(f"pytest-ddp/{self._public_name}", str(listener.getsockname()[1]))
            return listener
        raise HandshakeError(problem)

    def _ports(self) -> list[int]:
        """Return the launcher's port, or else some that are derived from the job's name."""
        first = int(self._public_name, 16)
        derived = [_PORTS[(first + step) % len(_PORTS)] for step in range(_PORT_TRIES)]
        return [self.launch.port] if self.launch.port else derived

    def _published_ports(self) -> Iterator[int]:
        """Keep reading the port from torchrun's store, where a stale one may come first."""
        with suppress(RuntimeError):  # The store has gone.
            store, key = self._store(), f"pytest-ddp/{self._public_name}"
            while True:
                yield _as_port(store.get(key)) if store.check([key]) else 0

    def _store(self) -> Any:
        from torch.distributed import TCPStore

        return TCPStore(self.host, self.launch.port, timeout=timedelta(seconds=self.time_left + 1))


def await_message(channel: Channel, timeout: float) -> Message | None:
    """Return the next message; None if the time is up or the other end has closed."""
    deadline = time.monotonic() + timeout
    while not channel.inbox and not channel.at_eof and (left := deadline - time.monotonic()) > 0:
        if channel.is_readable(min(left, _LONGEST_POLL)):
            channel.pump()
    return channel.inbox.popleft() if channel.inbox else None


def interface_of(address: str) -> str:
    """Return the name of the interface with this address; nothing for loopback."""
    plain = address.removeprefix("::ffff:")
    for name, addresses in psutil.net_if_addrs().items():
        if not _is_loopback(plain) and any(one.address == plain for one in addresses):
            return name
    return ""


def _as_port(value: bytes) -> int:
    """Return the port in a value of torchrun's store, which anyone can write; 0 if it is none."""
    return int(value) if re.fullmatch(rb"\d{1,5}", value) and int(value) < 1 << 16 else 0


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
        with suppress(OSError, subprocess.SubprocessError):
            command = ["scontrol", "show", "node", "--", launch.host]
            shown = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
            if found := re.search(r"NodeAddr=(\S+)", shown.stdout):
                return found[1]
    return launch.host
