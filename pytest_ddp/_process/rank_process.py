"""One rank, as the controller sees it."""

import socket
from collections.abc import Mapping

from pytest_ddp._process.client import ForkServerClient
from pytest_ddp._protocol.channel import Channel
from pytest_ddp._protocol.streams import RankFds, Stream


class RankProcess:
    """Starts a rank's process, and holds the channels and the files that lead to it."""

    def __init__(
        self,
        rank: int,
        server: ForkServerClient,
        argv: list[str] | None,
        environ: Mapping[str, str],
        cwd: str,
    ) -> None:
        self.rank = rank
        self.server = server
        self.killed = False
        self.streams = (Stream(), Stream(), Stream(), Stream(), Stream(in_memory=True))
        self.stdout, self.stderr, self.terminal, self.stacks, self.journal = self.streams
        requests, their_requests = socket.socketpair()
        interrupts, their_interrupts = socket.socketpair()
        self.requests, self.interrupts = Channel(requests), Channel(interrupts)
        with their_requests, their_interrupts:
            fds = RankFds(
                their_requests.fileno(),
                their_interrupts.fileno(),
                self.terminal.fd,
                self.stacks.fd,
                self.journal.fd,
            )
            self.child = server.start(argv, environ, cwd, [self.stdout.fd, self.stderr.fd, *fds])

    @property
    def alive(self) -> bool:
        return self.child.code is None and not self.killed and not self.requests.is_closed()

    def signal(self, number: int, after: float = 0.0) -> None:
        self.server.signal(self.child, number, after)

    def close(self) -> None:
        self.requests.close()
        self.interrupts.close()
        for stream in self.streams:
            stream.close()
