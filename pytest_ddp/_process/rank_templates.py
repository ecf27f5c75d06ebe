"""Templates that have each imported the user's code with one rank's variables.

They take the place of the one template when collection reads a launcher's variable. Each is a fork
of the clean template that collects once, and then forks that rank as often as it is needed.
"""

from collections.abc import Mapping

from pytest_ddp._process.client import ForkServerClient
from pytest_ddp._protocol.processes import BeTemplate

#: It changes with each lease, and code that reads it as it is imported is no better off for a fork.
_NOT_IN_KEY = "CUDA_VISIBLE_DEVICES"


class RankTemplates:
    """Starts a template for each distinct set of variables, and keeps it for the whole run."""

    def __init__(self) -> None:
        self._servers: dict[frozenset[tuple[str, str]], ForkServerClient] = {}
        #: Why some rank has no template, and so collects again whenever it is replaced.
        self.problem = ""

    def find(self, variables: Mapping[str, str]) -> ForkServerClient | None:
        """Return the template for these variables, unless there is none or it has been killed."""
        server = self._servers.get(_key(variables))
        if server is not None and not server.check() and not server.fork_problem:
            self._servers.pop(_key(variables)).close()
            return None
        return server

    def start(
        self,
        variables: Mapping[str, str],
        parent: ForkServerClient,
        environ: Mapping[str, str],
        cwd: str,
        request: BeTemplate,
    ) -> None:
        """Start the template for these variables, without waiting for it."""
        server = self._servers[_key(variables)] = ForkServerClient()
        server.start_below(parent, environ, cwd, request)

    def is_usable(self, server: ForkServerClient) -> bool:
        """Wait until a template has collected, and say whether ranks can be forked from it."""
        server.await_ready()
        if server.fork_problem:
            self.problem = self.problem or server.fork_problem
            server.close()
        return not server.fork_problem

    def close(self) -> None:
        for server in self._servers.values():
            server.ask_to_stop()
        while self._servers:
            self._servers.popitem()[1].close()


def _key(variables: Mapping[str, str]) -> frozenset[tuple[str, str]]:
    return frozenset(pair for pair in variables.items() if pair[0] != _NOT_IN_KEY)
