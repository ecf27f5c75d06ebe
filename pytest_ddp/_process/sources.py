"""Where ranks come from. In order of preference:

- the template, a fork of the controller after collection;
- if collection has read a launcher's variable, a template for each rank: a fork of the clean
  template that collects once with that rank's variables, and then forks it as often as needed;
- the clean template, a new interpreter with torch loaded, whose forks collect again;
- new interpreters, which import torch and collect again.
"""

import random
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pytest

from pytest_ddp._common.environment import VIRTUAL_GPUS, changes_since, hash_seed, rank_environ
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
    SPAWN_REASON,
    file_key,
    tests_by_function,
)
from pytest_ddp._config.settings import Settings
from pytest_ddp._gpu import devices
from pytest_ddp._gpu.placement import Inventory
from pytest_ddp._process import fork_server
from pytest_ddp._process.client import (
    ForkServerClient,
    RankProcess,
    close_all,
    python_command,
    spawn_clean_server,
)
from pytest_ddp._process.script_sources import ScriptSources
from pytest_ddp._protocol.processes import BeTemplate
from pytest_ddp._protocol.requests import CollectionStart, Recollect
from pytest_ddp._sandbox import wandb_account

#: It changes with each lease, and code that reads it as it is imported is no better off for a fork.
_NOT_IN_KEY = "CUDA_VISIBLE_DEVICES"
_RANK_MODULE = "pytest_ddp._rank.main"
#: With one hash seed, parameters that come from a set pair up across the ranks.
_HASH_SEED = {"PYTHONHASHSEED": str(random.SystemRandom().getrandbits(31))}
#: A clean template that was started while collection still went on. Whoever uses it takes it out.
_STARTED_EARLY = pytest.StashKey[list[ForkServerClient]]()


@dataclass(frozen=True)
class RankSource:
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
    #: A folder on this machine that only this user can enter. It lasts as long as the server.
    scratch: str = ""

    def start(self, rank: int, variables: dict[str, str]) -> RankProcess:
        environ = variables if self.environ is None else rank_environ(self.environ, variables, rank)
        return RankProcess(rank, self.server, self.command, environ, self.cwd)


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
        self._others: dict[str, Sources] = {}
        self._is_for_repeats = False
        #: A clean template that has been started, and not yet waited for.
        self._starting: list[ForkServerClient] = []
        self._spawn_command = python_command(_RANK_MODULE)
        self._warm: RankSource | None = None
        self._clean: RankSource | None = None
        #: Set if each rank must import the user's code with its own variables.
        self.has_rank_templates = False
        #: Why some rank has no template, and so collects again whenever it is replaced.
        self.template_problem = ""
        self._templates: dict[frozenset[tuple[str, str]], ForkServerClient] = {}
        self._retired: list[ForkServerClient] = []
        self.scripts = ScriptSources()
        #: For the header.
        self.description = "spawned" if self._method == "spawn" else "forked"
        if reason := config.stash.get(SPAWN_REASON, ""):
            self.description += f" ({reason}; --ddp-start-method=fork tries it)"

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
    def spawns(self) -> bool:
        """Whether every rank is a new interpreter."""
        return self._method == "spawn"

    @property
    def forks(self) -> bool:
        """Whether ranks are forks of a template, which know all tests without collecting."""
        if self.has_rank_templates:
            return not self.template_problem and self.clean().command is None
        return self._warm is not None and self._warm.server.check()

    def start_template(
        self, prepare: Callable[[], None], become_rank: Callable[[], object]
    ) -> None:
        """Fork the template, or note why ranks have to collect again."""
        if self.spawns:
            return
        problem = ""
        if self._method == "auto":
            problem = fork_server.lost_threads(self._config.stash[EARLY_THREADS])
        if not problem and (reads := self._config.stash[READS]).reads:
            self.has_rank_templates = True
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
        own = self._apart(hash_seed(seeds, rank))
        own._is_for_repeats = True
        own._cover(self._config.stash[CURRENT_ITEM], lambda settings: settings.explore)
        return own

    def with_imitations(self) -> "Sources":
        """Return sources whose ranks import for themselves, on their virtual GPUs and nodes."""
        own = self._apart({})
        own._cover(self._config.stash[CURRENT_ITEM], lambda settings: settings.layout.is_virtual)
        return own

    def _apart(self, variables: dict[str, str]) -> "Sources":
        if (key := str(variables)) not in self._others:
            own = self._others[key] = Sources(self._session, self._environ | variables)
            own._cwd, own.has_rank_templates = self._cwd, not self.spawns
            own._starting = [own._start_clean()]
        return self._others[key]

    def _cover(self, item: pytest.Item, is_like_it: Callable[[Settings], bool]) -> None:
        """Let the templates know this test and the others that will need them, and no more."""
        if self.has_rank_templates and all(test.path != item.path for test in self._tests):
            self._retire_templates()
            marked = (test for test in self._session.items if SETTINGS in test.stash)
            self._tests = [item, *(test for test in marked if is_like_it(test.stash[SETTINGS]))]

    def prepare(self, rank: int, variables: dict[str, str]) -> bool:
        """Start this rank's template if it needs one. Say whether `for_rank` would not wait."""
        clean, key = self.best(), _key(variables)
        if not self.has_rank_templates or clean.command is not None:
            return True
        if (server := self._templates.get(key)) is not None:
            if server.check() or server.fork_problem:
                return server.is_ready or not server.alive
            server.close()  # It has been killed.
        tests = self._tests or [item for item in self._session.items if SETTINGS in item.stash]
        request = BeTemplate(
            self.recollect(rank_arguments(self._config), tests),
            bool(self.inventory.gpus),
            tempfile.mkdtemp(dir=clean.scratch) if self._is_for_repeats else "",
        )
        environ = rank_environ(clean.environ or {}, variables, rank)
        server = self._templates[key] = ForkServerClient()
        server.start_below(clean.server, environ, clean.cwd, request)
        return False

    def for_rank(self, rank: int, variables: dict[str, str]) -> RankSource:
        """Return the quickest source of a rank with these variables."""
        self.prepare(rank, variables)
        source = self.best()
        if (server := self._templates.get(_key(variables))) is not None:
            server.await_ready()
            if not server.fork_problem:
                return replace(source, server=server, args=None, cwd=self._cwd)
            self.template_problem = self.template_problem or server.fork_problem
            server.close()
        return source

    def best(self) -> RankSource:
        """Return the quickest source that works for any rank."""
        if self._warm is not None and self._warm.server.check():
            return self._warm
        return self.clean()

    def clean(self) -> RankSource:
        """Return a source of ranks that have imported none of the user's code."""
        if self._clean is not None and not self._clean.server.check():
            self._clean.server.close()
            self._clean = None
        if self._clean is None:
            early = self._starting or self._config.stash.get(_STARTED_EARLY, [])
            server = early.pop() if early else self._start_clean()
            server.await_ready()
            environ = {**_HASH_SEED, **self._environ}
            command = self._spawn_command if self.spawns or server.fork_problem else None
            folder = str(self._config.invocation_params.dir)
            args = rank_arguments(self._config)
            self._clean = RankSource(
                server, command, environ, folder, args, self.basetemp, scratch=server.scratch
            )
        return self._clean

    def recollect(self, args: list[str], wanted: Iterable[pytest.Item]) -> Recollect:
        """Return the request to collect the files of the `wanted` tests."""
        config = self._config
        files, reads = {file_key(item) for item in wanted}, config.stash[READS]
        request = Recollect(
            args=args,
            files=sorted(files),
            workerinput=getattr(config, "workerinput", None),
            options=plugins.drawn_options(config),
        )
        if not reads.reads:
            return request
        has_gpus = bool(self._environ.get(VIRTUAL_GPUS) or self.inventory.gpus)
        shares_draws = config.stash[OPTIONS].start_method != "spawn"
        start = CollectionStart(
            variables=reads.changed_variables,
            seeds=reads.seeds if shares_draws else {},
            tests=tests_by_function(
                item for item in config.stash[COLLECTED] if file_key(item) in files
            ),
            has_seen_gpus=reads.has_counted_gpus and has_gpus,
        )
        return replace(request, start=start)

    def close(self) -> None:
        self.scripts.close()
        while self._others:
            self._others.popitem()[1].close()
        close_all([*self._templates.values(), *self._retired])
        self._templates, self._retired = {}, []
        sources = (source for source in (self._warm, self._clean) if source is not None)
        close_all([*self._starting, *(source.server for source in sources)])
        self._warm, self._clean, self._starting = None, None, []

    def _retire_templates(self) -> None:
        """One that still has ranks must outlive them, since they may have fixtures to tear down."""
        servers, self._templates = [*self._retired, *self._templates.values()], {}
        self._retired = [server for server in servers if server.check() and server.has_children]
        close_all([server for server in servers if server not in self._retired])
        for server in self._retired:
            server.is_retired = True

    def _start_clean(self) -> ForkServerClient:
        cuda = bool(self.inventory.gpus)
        return _start_clean_template(self._environ, forks=not self.spawns, cuda=cuda)

    def _fork_template(self, prepare: Callable[[], None], become_rank: Callable[[], object]) -> str:
        """Fork it and try it out. Return what is wrong with it, if anything."""
        cuda = bool(self.inventory.gpus)

        def warm_up() -> str:
            coverage.stop_inherited()
            return fork_server.warm_up(prepare) or fork_server.probe_fork(cuda=cuda)

        server = ForkServerClient()
        self._warm = RankSource(server, None, self._environ, self._cwd, None, self.basetemp)
        server.fork_server(warm_up, become_rank)
        self._warm = replace(self._warm, scratch=server.scratch)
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


def start_early(config: pytest.Config) -> None:
    """Let the clean template import torch on another core, while collection goes on."""
    environ = os.environ.copy()
    cuda = bool(devices.take_inventory(environ).gpus)
    unused = config.stash[_STARTED_EARLY] = [_start_clean_template(environ, forks=True, cuda=cuda)]
    config.add_cleanup(lambda: close_all(unused))


def _start_clean_template(
    environ: Mapping[str, str], *, forks: bool, cuda: bool
) -> ForkServerClient:
    """Start it, without waiting. Unless it `forks`, it only starts other interpreters."""
    modules = [_RANK_MODULE, "pytest_ddp._rank.worker"]
    if "wandb" in sys.modules:  # It is slow to import, and reads no rank meanwhile.
        modules.append("wandb")
    environ = rank_environ({**_HASH_SEED, **environ}, {}, 0)
    return spawn_clean_server(environ, modules if forks else (), cuda=cuda)


def _key(variables: Mapping[str, str]) -> frozenset[tuple[str, str]]:
    return frozenset(pair for pair in variables.items() if pair[0] != _NOT_IN_KEY)
