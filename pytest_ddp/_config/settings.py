"""The one table of settings, and which of an option and a marker wins.

Each setting is a field that `_setting` declares. A field of `Settings` is an argument of the `ddp`
marker and of `ddp_group.using`. One of `Options` is an option `--ddp-NAME` and an ini key
`ddp_NAME`. One of `_Shared` is all of these.
"""

# ruff: noqa: RUF009  (`_setting` returns a `dataclasses.field`)

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, TypeVar

from pytest_ddp._common.arguments import Fault
from pytest_ddp._config import values
from pytest_ddp._config.values import SettingError
from pytest_ddp._protocol.jobs import JobPlan, JobStart
from pytest_ddp._protocol.requests import RunUsersCode
from pytest_ddp._protocol.sandbox import Sandbox
from pytest_ddp._protocol.watch import Order
from pytest_ddp.strategies.launch_variables import balanced_placement
from pytest_ddp.strategies.launchers import RankEnvironment
from pytest_ddp.trace import Rule

DEFAULT_TIMEOUT = 300.0
#: The checks that watch an unchanged test.
CHECKS = ("check_sync", "check_data", "check_rng")
#: The arguments whose values add up, from the option and the widest marker to `using`.
CUMULATIVE = ("accept", "rules", "local_parameters")
_NAMEABLE = frozenset([*CHECKS, "rules", "check_collectives", "explore"])

R = TypeVar("R", bound=RunUsersCode)


@dataclass(frozen=True)
class SettingSpec:
    """How a setting is read, and what `--help` says of its option."""

    #: A function of `values`. An option's text becomes a number first if its `metavar` says so.
    parse: Callable[[str, Any], Any]
    #: Empty for a flag.
    metavar: str = ""
    help: str = ""
    #: The option's name, where that is not the field's.
    option: str = ""


def _setting(
    default: Any,
    parse: Callable[[str, Any], Any],
    metavar: str = "",
    help: str = "",
    *,
    option: str = "",
    compare: bool = True,
) -> Any:
    spec = SettingSpec(parse, metavar, help.format(default=default), option)
    return field(default=default, compare=compare, metadata={SettingSpec: spec})


def _flag(help: str, option: str = "") -> Any:
    return _setting(False, values.flag, help=help, option=option)


def _choice(words: str, help: str) -> Any:
    """Declare a setting that is one of these words. The first is its default."""
    allowed = tuple(words.split("|"))
    return _setting(allowed[0], partial(values.one_of, allowed=allowed), words, help)


def _folder(default: str, help: str) -> Any:
    return _setting(default, lambda source, path: path, "FOLDER", help)


@dataclass(frozen=True, kw_only=True)
class _Shared:
    """The settings that an option gives every test, and a marker one test."""

    device: str = _choice(
        "auto|cpu|cuda|virtual",
        "where ddp.device is; virtual gives GPUs and NCCL that are computed on the CPU",
    )
    virtual_gpus: int | None = _setting(
        None, values.count, "N", "the virtual GPUs of a node (default: one for each rank, or 2)"
    )
    nodes: int | None = _setting(
        None, values.node_count, "N", "spread the ranks over this many virtual nodes (default: 1)"
    )
    #: Infinite if the limit is turned off.
    timeout: float | None = _setting(
        None,
        values.time_limit,
        "SECONDS",
        "time limit per test, 0 for none (default: pytest-timeout's, else 300)",
    )
    fresh: bool = _flag("give every test processes of its own")
    seed: str = _choice(
        "rank|same|off", "how each test seeds the ranks' generators (default: rank, each its own)"
    )
    check_sync: bool = _flag("fail a test whose DDP replicas differ after an optimizer step")
    check_data: bool = _flag(
        "fail a test whose ranks or workers train on the same samples, or in one order"
    )
    check_rng: bool = _flag("fail a test whose ranks or workers train on the same random numbers")
    accept: tuple[str, ...] = _setting(
        (), values.finding_codes, "CODE[,CODE...]", "the codes of findings that fail no test"
    )
    explore: bool = _flag("run each test that passes again, under other legal orders of its ranks")
    explore_limit: int = _setting(
        50, values.count, "N", "the most orders to try for a test (default: {default})"
    )
    budget: float | None = _setting(
        None,
        values.seconds,
        "SECONDS",
        "the time for a check's orders or kills (default: no limit)",
    )
    parallel_runs: int | None = _setting(
        None, values.count, "N", "a script's runs that a check makes at once (default: as fit)"
    )
    allow_network: bool = _flag("let the runs that a check repeats or kills connect to other hosts")
    allow_wandb: bool = _flag(
        "give ranks and scripts your W&B key and mode, in place of logging offline"
    )


@dataclass(frozen=True)
class Layout:
    """How a test's ranks are spread over the nodes that this machine imitates."""

    world_size: int
    env: RankEnvironment | None
    #: How many each node has; 0 on the CPU and on real GPUs.
    virtual_gpus: int = 0
    #: How many virtual nodes there are. The nodes of an `env` may be no more than its variables.
    nodes: int = 1
    shared_disk: bool = True

    @property
    def ranks_per_node(self) -> tuple[int, ...]:
        if self.env:
            return self.env.ranks_per_node
        return balanced_placement(self.world_size, self.nodes)

    @property
    def node_ranks(self) -> list[int]:
        """The node of each rank."""
        if self.env:
            return [rank.node_rank for rank in self.env.ranks]
        return [node for node, ranks in enumerate(self.ranks_per_node) for _ in range(ranks)]

    @property
    def node_names(self) -> list[str]:
        """The host names, as an imitated srun has them too. None on a single node."""
        return [f"node{node + 1:02}" for node in range(self.nodes)] if self.nodes > 1 else []

    @property
    def is_virtual(self) -> bool:
        return bool(self.virtual_gpus or self.node_names)


@dataclass(frozen=True)
class Settings(_Shared):
    """How one test runs."""

    #: A marker may list several of these two, and the test then runs with each.
    world_size: int = _setting(2, partial(values.each, parse=values.count))
    backend: str = _setting("auto", partial(values.each, parse=values.backend))
    init: bool = _setting(True, values.flag)
    env: RankEnvironment | None = _setting(None, values.environment)
    shared_disk: bool = _setting(True, values.flag)
    check_collectives: bool = _setting(True, values.flag)
    inject: tuple[Fault, ...] = _setting((), values.faults)
    #: Not compared, since a user's rule need not be hashable.
    rules: tuple[Rule, ...] = _setting((), values.rules, compare=False)
    local_parameters: tuple[str, ...] = _setting((), values.texts)

    #: Set for a run whose whole trace is wanted, although it may have no rules.
    is_recorded: bool = False
    #: Set for a run of the audit.
    is_surveyed: bool = False
    #: Set for a run that a check repeats or kills, which also gets new processes.
    sandbox: Sandbox | None = None
    #: Set for a run of a `Job`.
    job: JobStart | None = None
    #: If set, the ranks import separately, with their "own" hash seeds or all with the "same".
    hash_seeds: str = ""
    #: Added to the time limit, for the stops that are forced on the ranks.
    extra_seconds: float = 0.0
    #: The checks that a marker or `ddp_group.using` names, and not just an option or a default.
    named: frozenset[str] = frozenset()
    #: Those that `using` names.
    named_by_using: frozenset[str] = frozenset()

    @property
    def layout(self) -> Layout:
        nodes = min(self.nodes or (1 if self.shared_disk else 2), self.world_size)
        if self.env and (self.nodes or not self.shared_disk or self.device == "virtual"):
            nodes = len(self.env.ranks_per_node)
        layout = Layout(self.world_size, self.env, 0, nodes, self.shared_disk or nodes == 1)
        if self.device != "virtual":
            return layout
        # Many scripts that want several GPUs leave without a word if they find only one.
        least = 2 if len(layout.ranks_per_node) == 1 else 1
        return replace(layout, virtual_gpus=self.virtual_gpus or max(least, *layout.ranks_per_node))

    @property
    def for_processes(self) -> "Settings":
        """These settings, without those that may change from one call on some ranks to the next."""
        varying = [*CHECKS, *CUMULATIVE, "is_recorded", "is_surveyed", "named", "named_by_using"]
        varying += ["timeout", "inject", "explore", "explore_limit", "budget", "parallel_runs"]
        return replace(self, **{name: getattr(Settings, name) for name in varying})

    @property
    def reaches_wandb(self) -> bool:
        """Whether the run has the user's own W&B settings. In a sandbox that takes both flags."""
        return self.allow_wandb and (self.sandbox is None or self.allow_network)

    def instruct(self, request: R, plan: JobPlan | None = None) -> R:
        """Return the request, with what these settings ask of the user's code in a rank."""
        faults = [[fault.kind, fault.step, fault.rank] for fault in self.inject]
        checks: dict[str, Any] = self.checks if plan is None else {**self.checks, "job": [plan]}
        request = replace(request, checks=checks, faults=faults, accept=list(self.accept))
        return replace(request, seed=self.seed, job=self.job)

    @property
    def checks(self) -> dict[str, list[str]]:
        """Map each check that the ranks must record for to the arguments of its recorder."""
        found: dict[str, list[str]] = {name: [] for name in CHECKS if getattr(self, name)}
        if self.check_sync:
            found["check_sync"] = list(self.local_parameters)
        if self.rules or self.is_recorded:
            found["rules"] = []
        if self.is_surveyed:
            found["survey"] = []
        if self.device == "virtual":
            found["gpus"] = []
        return found


@dataclass(frozen=True)
class Options(_Shared):
    """What the command line and the ini file say."""

    world_sizes: tuple[int, ...] = _setting(
        (2,),
        values.world_sizes,
        "N[,N...]",
        "ranks per test; several sizes run each test at each (default: 2)",
        option="world-size",
    )
    #: For `ddp_group`, whose ranks are all on one node however many a launcher has.
    driven_sizes: tuple[int, ...] = (2,)
    max_world_size: int = _setting(
        64, values.count, "N", "the largest world size to accept (default: {default})"
    )
    backends: tuple[str, ...] = _setting(
        ("auto",),
        values.backends,
        "auto|gloo|nccl",
        "auto is NCCL if every rank can have a GPU, else Gloo",
        option="backend",
    )
    start_method: str = _choice(
        "auto|fork|spawn", "auto forks ranks from a warm template where it is safe"
    )
    all_tests: bool = _flag("run every test on ranks, except those with the no_ddp marker", "all")
    strict: bool = _flag(
        "fail a test in which a check compared nothing, or a feature turned itself off"
    )
    replay_order: Order | None = _setting(
        None,
        values.order,
        "CODE",
        "run each test again, under the order that a report on a race names",
    )
    debug_rank: int | None = _setting(
        None, values.rank, "N", "the only rank that stops at a breakpoint, and that --pdb enters"
    )
    timeline: str = _folder(
        "", "write a page of what all ranks did there, for each test that fails"
    )
    require_gpus: bool = _flag(
        "fail a test that lacks GPUs, and do not skip it or move it to the CPU"
    )
    share_gpu: bool = _flag("put several ranks on one GPU where there are too few")
    gpu_wait: float = _setting(
        1800.0,
        values.seconds,
        "SECONDS",
        "how long to wait for GPUs that other runs hold (default: {default:g})",
    )
    #: Not below TMPDIR, which schedulers give each job its own of.
    lease_dir: str = _folder(
        "/tmp/pytest-ddp-gpus", "where runs on a host lease GPUs (default: {default})"
    )
    launcher: str = _choice(
        "auto|env|none", "auto follows torchrun, srun and mpirun; env follows RANK"
    )
    node_wait: float = _setting(
        120.0,
        values.seconds,
        "SECONDS",
        "how long a launcher's processes wait for each other (default: {default:g})",
    )
    releases: bool = _flag(
        "also run each regression case on the old releases that it names, installing them"
    )
    release_cache: str = _folder(
        "", "where old releases are installed (default: in pytest's cache)"
    )


def _specs(table: type[_Shared]) -> dict[str, SettingSpec]:
    own_first = sorted(fields(table), key=lambda each: each.kw_only is True)
    return {each.name: each.metadata[SettingSpec] for each in own_first if each.metadata}


#: By the name of the field.
MARKER_ARGUMENTS, OPTION_FIELDS = _specs(Settings), _specs(Options)


def variants(
    options: Options, arguments: Mapping[str, Any], *, driven: bool = False
) -> list[Settings]:
    """Return the settings of each run of a test with these marker arguments."""
    chosen = parse_arguments(arguments, options.max_world_size)
    sizes = chosen.get("world_size", options.driven_sizes if driven else options.world_sizes)
    _require_ranks_for_nodes(chosen, max(sizes))
    backends = chosen.pop("backend", options.backends)
    defaults = Settings(**{each.name: getattr(options, each.name) for each in fields(_Shared)})
    return [
        _applied(defaults, chosen | {"world_size": size, "backend": backend})
        for backend in backends
        for size in sizes
    ]


def override(settings: Settings, arguments: Mapping[str, Any], limit: int) -> Settings:
    """Return `settings` with the arguments of `ddp_group.using` applied."""
    chosen = parse_arguments(arguments, limit)
    _require_ranks_for_nodes(chosen, max(chosen.get("world_size", [settings.world_size])))
    for name in {"world_size", "backend"} & chosen.keys():
        if len(chosen[name]) > 1:
            raise SettingError(
                f"{name} takes one value here, got {arguments[name]!r}; "
                "to run at several, put the list in the test's ddp marker"
            )
        chosen[name] = chosen[name][0]
    return replace(_applied(settings, chosen), named_by_using=_NAMEABLE.intersection(chosen))


def merged(wider: Mapping[str, Any], closer: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of two markers together. The closer wins, unless their values add up."""
    both = (name for name in CUMULATIVE if name in wider and name in closer)
    added = {name: values.listed(wider[name]) + values.listed(closer[name]) for name in both}
    nodes, size = wider.get("nodes"), closer.get("world_size")
    if isinstance(closer.get("env"), RankEnvironment) and nodes:
        wider = {**wider, "nodes": len(closer["env"].ranks_per_node)}
    elif type(nodes) is int and type(size) is int and 0 < size < nodes:
        wider = {**wider, "nodes": size}  # Fewer ranks take fewer nodes.
    return {**wider, **closer, **added}


def _require_ranks_for_nodes(chosen: dict[str, Any], size: int) -> None:
    """A test that asks for nodes may still be run on one rank by an option, or a wider marker."""
    nodes = chosen.get("nodes", 1)
    if nodes > size and (size > 1 or "world_size" in chosen) and not chosen.get("env"):
        raise SettingError(
            f"nodes is {nodes}, but world_size is {size}, and each node needs a rank; "
            f"pass world_size={nodes} or more"
        )


def _applied(wider: Settings, chosen: dict[str, Any]) -> Settings:
    """Return the settings with parsed arguments applied, if they do not contradict each other."""
    sums = {name: getattr(wider, name) + chosen.get(name, ()) for name in CUMULATIVE}
    values.require_known_codes("accept", chosen.get("accept", ()), has_rules=bool(sums["rules"]))
    named = wider.named | _NAMEABLE.intersection(chosen)
    settings = replace(wider, **chosen | sums, named=named)
    if wider.device == "virtual" and settings.device != "cpu":
        settings = replace(settings, device="virtual")  # They serve a test that asks for GPUs.
    if settings.env is not None and settings.env.world_size != settings.world_size:
        raise SettingError(
            f"world_size is {settings.world_size}, but env={settings.env!r} has "
            f"{settings.env.world_size} ranks; leave world_size out"
        )
    if settings.env and chosen.get("nodes") not in (None, len(settings.env.ranks_per_node)):
        raise SettingError(
            f"nodes is {settings.nodes}, but env={settings.env!r} has "
            f"{len(settings.env.ranks_per_node)}; make the two agree"
        )
    for fault in settings.inject:
        if fault.rank is not None and fault.rank >= settings.world_size:
            raise SettingError(
                f"{fault!r} is for a rank that a world of size {settings.world_size} does not have"
            )
    if (settings.backend, settings.device) == ("nccl", "cpu"):
        raise SettingError("NCCL cannot run on device='cpu'; use backend='gloo', or device='auto'")
    return settings


def id_suffix(settings: Settings, among: list[Settings]) -> str:
    """Return what tells this run of a test from its other runs, such as `ws2`."""
    parts = []
    if len({other.backend for other in among}) > 1:
        parts.append(settings.backend)
    if len({other.world_size for other in among}) > 1:
        parts.append(f"ws{settings.world_size}")
    return "-".join(parts)


def parse_arguments(arguments: Mapping[str, Any], limit: int) -> dict[str, Any]:
    """Check a marker's arguments. `world_size` and `backend` come back as tuples."""
    for name in arguments.keys() - MARKER_ARGUMENTS.keys():
        raise SettingError(
            f"unknown argument {name!r}{values.did_you_mean(name, MARKER_ARGUMENTS)}; "
            f"the arguments are {', '.join(MARKER_ARGUMENTS)}"
        )
    parsed = {name: MARKER_ARGUMENTS[name].parse(name, value) for name, value in arguments.items()}
    for size in parsed.get("world_size", ()):
        values.require_within_limit("world_size", size, limit)
    if env := parsed.get("env"):
        values.require_within_limit("the size of env", env.world_size, limit)
        parsed.setdefault("world_size", (env.world_size,))
    return parsed
