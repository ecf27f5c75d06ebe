"""Where ranks come from. In order of preference:

- the template, a fork of the controller after collection;
- if collection has read a launcher's variable, a template for each rank (`rank_templates`);
- the clean template, a new interpreter with torch loaded, whose forks collect again;
- new interpreters, which import torch and collect again.
"""

import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pytest

from pytest_ddp._common.environment import changes_since, hash_seed, rank_environ
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import coverage, plugins
from pytest_ddp._compat import pytest as compat
from pytest_ddp._config.keys import (
    COLLECTED,
    CURRENT_ITEM,
    EARLY_THREADS,
    OPTIONS,
    READS,
    SETTINGS,
    file_key,
    tests_by_function,
)
from pytest_ddp._gpu import devices
from pytest_ddp._gpu.placement import Inventory
from pytest_ddp._process import clean_template, fork_server
from pytest_ddp._process.client import ForkServerClient, RankProcess, python_command
from pytest_ddp._process.script_sources import ScriptSources
from pytest_ddp._protocol.processes import BeTemplate
from pytest_ddp._protocol.requests import CollectionStart, Recollect
from pytest_ddp._sandbox import wandb_account

#: It changes with each lease, and code that reads it as it is imported is no better off for a fork.
_NOT_IN_KEY = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Source:
    """One way to start ranks: a fork server, and what to ask of it."""

    server: ForkServerClient
    #: None for a fork.
    command: list[str] | None
    #: None on another machine, whose agent adds its own.
    environ: dict[str, str] | None
    cwd: str
    #: The arguments with which its ranks collect again; None if they need not.
    args: list[str] | None
    basetemp: Path | None
    relay_port: int = 0

    def start(self, rank: int, variables: dict[str, str]) -> RankProcess:
        environ = variables if self.environ is None else rank_environ(self.environ, variables, rank)
        return RankProcess(rank, self.server, self.command, environ, self.cwd)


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


class Sources:
    """This machine's sources of ranks. Each is started when it is first needed."""

    def __init__(self, session: pytest.Session, environ: dict[str, str] | None = None) -> None:
        self._session = session
        self._config = config = session.config
        self.basetemp = compat.basetemp(config)
        self._method = config.stash[OPTIONS].start_method
        # As they are after collection: an ordinary test's changes must not reach the ranks.
        self._users_environ, self._cwd = environ or os.environ.copy(), os.getcwd()
        self._wandb_folder = str(self.basetemp or tempfile.gettempdir())
        self._environ = wandb_account.offline(self._users_environ, self._wandb_folder)
        #: The tests whose files a rank's template collects; if empty, all that use ranks.
        self._tests: list[pytest.Item] = []
        self._by_seed: dict[str, Sources] = {}
        self._is_for_repeats = False
        #: A clean template that has been started, and not yet waited for.
        self._starting: ForkServerClient | None = None
        self._spawn_command = python_command(clean_template.RANK_MODULE)
        self._warm: Source | None = None
        self._clean: Source | None = None
        #: Set if each rank must import the user's code with its own variables.
        self.rank_templates: RankTemplates | None = None
        self.scripts = ScriptSources()
        #: For the header.
        self.description = "spawned" if self._method == "spawn" else "forked"

    @cached_property
    def inventory(self) -> Inventory:
        """The GPUs that ranks could use."""
        return devices.take_inventory(self._environ)

    @property
    def wandb_variables(self) -> dict[str, str | None]:
        """The changes that give a rank the user's own W&B settings back."""
        return changes_since(self._environ, to=self._users_environ)

    def environ_of_test(self, *, with_wandb: bool) -> dict[str, str]:
        """Return the running test's variables, for a function or a script that it runs."""
        if with_wandb:
            return dict(os.environ)
        return wandb_account.offline_unless_set(os.environ, self._wandb_folder, self._users_environ)

    @property
    def forks(self) -> bool:
        """Whether ranks are forks of a template, which know all tests without collecting."""
        if self.rank_templates is not None:
            return not self.rank_templates.problem and self.clean().command is None
        return self._warm is not None and self._warm.server.check()

    def start_template(
        self, prepare: Callable[[], None], become_rank: Callable[[], object]
    ) -> None:
        """Fork the template, or note why ranks have to collect again."""
        if self._method == "spawn":
            return
        problem = ""
        if self._method == "auto":
            problem = fork_server.lost_threads(self._config.stash[EARLY_THREADS])
        if not problem and (reads := self._config.stash[READS]).reads:
            self.rank_templates = RankTemplates()
            self.description = f"import with their own variables ({reads.describe()})"
            return
        problem = problem or self._fork_template(prepare, become_rank)
        if problem and self._method == "fork":
            raise pytest.UsageError(
                f"ranks cannot be forked, because {problem}; use --ddp-start-method=auto or spawn"
            )
        if problem:
            self.description = f"collect again ({problem})"

    def with_hash_seed(self, seeds: str, rank: int) -> "Sources":
        """Return sources whose ranks import for themselves, under the seed that this rank is due.

        Their interpreter is started now, without waiting, and serves the whole run.
        """
        variable = hash_seed(seeds, rank)
        if (key := str(variable)) not in self._by_seed:
            own = self._by_seed[key] = Sources(self._session, self._environ | variable)
            own._cwd, own._is_for_repeats = self._cwd, True
            own.rank_templates = None if self._method == "spawn" else RankTemplates()
            own._starting = own._start_clean()
        self._by_seed[key]._cover(self._config.stash[CURRENT_ITEM])
        return self._by_seed[key]

    def _cover(self, item: pytest.Item) -> None:
        """Let the templates know this test and all that are marked for exploring, and no more."""
        if self.rank_templates is not None and all(one.path != item.path for one in self._tests):
            self.rank_templates.close()
            marked = (one for one in self._session.items if SETTINGS in one.stash)
            self._tests = [item, *(one for one in marked if one.stash[SETTINGS].explore)]

    def prepare(self, rank: int, variables: dict[str, str]) -> bool:
        """Start this rank's template if it needs one. Say whether `for_rank` would not wait."""
        templates, clean = self.rank_templates, self.best()
        if templates is None or clean.command is not None:
            return True
        if (server := templates.find(variables)) is not None:
            return server.is_ready or not server.alive
        tests = self._tests or [item for item in self._session.items if SETTINGS in item.stash]
        request = BeTemplate(
            recollect(self._config, rank_arguments(self._config), tests),
            bool(self.inventory.gpus),
            tempfile.mkdtemp(dir=clean.server.scratch) if self._is_for_repeats else "",
        )
        environ = rank_environ(clean.environ or {}, variables, rank)
        templates.start(variables, clean.server, environ, clean.cwd, request)
        return False

    def for_rank(self, rank: int, variables: dict[str, str]) -> Source:
        """Return the quickest source of a rank with these variables."""
        self.prepare(rank, variables)
        templates, source = self.rank_templates, self.best()
        if templates and (server := templates.find(variables)) and templates.is_usable(server):
            return replace(source, server=server, args=None, cwd=self._cwd)
        return source

    def best(self) -> Source:
        """Return the quickest source that works for any rank."""
        if self._warm is not None and self._warm.server.check():
            return self._warm
        return self.clean()

    def clean(self) -> Source:
        """Return a source of ranks that have imported none of the user's code."""
        if self._clean is not None and not self._clean.server.check():
            self._clean.server.close()
            self._clean = None
        if self._clean is None:
            forks = self._method != "spawn"
            server, self._starting = self._starting, None
            server = server or clean_template.take_early(self._config) or self._start_clean()
            server.await_ready()
            environ = {**clean_template.HASH_SEED, **self._environ}
            command = None if forks and not server.fork_problem else self._spawn_command
            folder = str(self._config.invocation_params.dir)
            self._clean = Source(
                server, command, environ, folder, rank_arguments(self._config), self.basetemp
            )
        return self._clean

    def close(self) -> None:
        self.scripts.close()
        while self._by_seed:
            self._by_seed.popitem()[1].close()
        if self._starting is not None:
            self._starting.close()
        if self.rank_templates is not None:
            self.rank_templates.close()
        for source in (self._warm, self._clean):
            if source is not None:
                source.server.close()
        self._warm = self._clean = self._starting = None

    def _start_clean(self) -> ForkServerClient:
        forks, cuda = self._method != "spawn", bool(self.inventory.gpus)
        return clean_template.start(self._environ, forks=forks, cuda=cuda)

    def _fork_template(self, prepare: Callable[[], None], become_rank: Callable[[], object]) -> str:
        """Fork it and try it out. Return what is wrong with it, if anything."""
        cuda = bool(self.inventory.gpus)

        def warm_up() -> str:
            coverage.stop_inherited()
            return fork_server.warm_up(prepare) or fork_server.probe_fork(cuda=cuda)

        server = ForkServerClient()
        self._warm = Source(server, None, self._environ, self._cwd, None, self.basetemp)
        server.fork_server(warm_up, become_rank)
        if server.fork_problem:
            self.close()
        return server.fork_problem


def rank_arguments(config: pytest.Config) -> list[str]:
    """Return pytest's arguments for a rank, with the options that decide the tests' names."""
    options = config.stash[OPTIONS]
    given = list(map(os.fspath, config.invocation_params.args))
    if config.stash[READS].reads:  # A rank may know a test's parameters by other ids.
        given = [
            arg.partition("[")[0] if arg in config.args and "::" in arg else arg for arg in given
        ]
    return [
        f"--ddp-world-size={','.join(map(str, options.world_sizes))}",
        f"--ddp-max-world-size={options.max_world_size}",
        *given,
    ]


def recollect(config: pytest.Config, args: list[str], wanted: Iterable[pytest.Item]) -> Recollect:
    """Return the request to collect the files of the `wanted` tests."""
    files, reads = {file_key(item) for item in wanted}, config.stash[READS]
    request = Recollect(
        args=args,
        files=sorted(files),
        workerinput=getattr(config, "workerinput", None),
        options=plugins.drawn_options(config),
    )
    if not reads.reads:
        return request
    shares_draws = config.stash[OPTIONS].start_method != "spawn"
    start = CollectionStart(
        variables=reads.changed_variables,
        seeds=reads.seeds if shares_draws else {},
        tests=tests_by_function(i for i in config.stash[COLLECTED] if file_key(i) in files),
    )
    return replace(request, start=start)


def _key(variables: Mapping[str, str]) -> frozenset[tuple[str, str]]:
    return frozenset(pair for pair in variables.items() if pair[0] != _NOT_IN_KEY)
