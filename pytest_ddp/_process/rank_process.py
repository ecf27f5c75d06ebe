"""One rank, as the controller sees it."""

import socket
from collections.abc import Mapping
from contextlib import ExitStack, closing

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
        #: It belongs to another of a launcher's processes, and so can be passed no descriptor.
        self.is_remote = False
        with ExitStack() as ours, ExitStack() as theirs:
            self.streams = [
                ours.enter_context(closing(Stream(in_memory=is_journal)))
                for is_journal in (False, False, False, False, True)
            ]
            self.stdout, self.stderr, self.terminal, self.stacks, self.journal = self.streams
            self.requests, their_requests = _channel_pair(ours, theirs)
            self.interrupts, their_interrupts = _channel_pair(ours, theirs)
            fds = RankFds(
                their_requests,
                their_interrupts,
                self.terminal.fd,
                self.stacks.fd,
                self.journal.fd,
            )
            self.child = server.start(argv, environ, cwd, [self.stdout.fd, self.stderr.fd, *fds])
            self._descriptors = ours.pop_all()

    @property
    def alive(self) -> bool:
        return self.child.code is None and not self.killed and not self.requests.is_closed()

    def signal(self, number: int, after: float = 0.0) -> None:
        self.server.signal(self.child, number, after)

    def close(self) -> None:
        self._descriptors.close()


def _channel_pair(ours: ExitStack, theirs: ExitStack) -> tuple[Channel, int]:
    """Return a channel and the descriptor of its other end, each to be closed by its stack."""
    one, other = socket.socketpair()
    return Channel(ours.enter_context(one)), theirs.enter_context(other).fileno()
