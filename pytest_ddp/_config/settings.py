"""Options and marker arguments: what they may be, and which one wins."""

import difflib
import math
import string
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from pytest_ddp._common.arguments import Fault
from pytest_ddp._protocol import watch
from pytest_ddp._protocol.requests import RunUsersCode
from pytest_ddp._protocol.sandbox import Sandbox
from pytest_ddp._protocol.watch import Order
from pytest_ddp.strategies.launchers import RankEnvironment
from pytest_ddp.trace import Rule, codes

BACKENDS = ("auto", "gloo", "nccl")
DEVICES = ("auto", "cpu", "cuda")
LAUNCHER_MODES = ("auto", "env", "none")
SEED_MODES = ("rank", "same", "off")
START_METHODS = ("auto", "fork", "spawn")
DEFAULT_TIMEOUT = 300.0
DEFAULT_EXPLORE_LIMIT = 50
MARKER_ARGUMENTS = (
    "world_size", "backend", "device", "timeout", "fresh", "init", "env", "check_sync",
    "check_collectives", "inject", "seed", "explore", "explore_limit", "check_data", "check_rng",
    "allow_network", "allow_wandb", "accept", "rules", "local_parameters",
)  # fmt: skip
#: The checks that watch an unchanged test.
CHECKS = ("check_sync", "check_data", "check_rng")
#: The arguments whose values add up, from the option and the widest marker to `using`.
CUMULATIVE = ("accept", "rules", "local_parameters")
_NAMEABLE = frozenset([*CHECKS, "rules", "check_collectives", "explore"])
_PERMISSIONS = ("allow_network", "allow_wandb")
_DEVICE_BACKENDS = ("cpu:gloo", "cuda:gloo", "cuda:nccl")
_OTHER_SPELLINGS = {"gpu": "cuda"}
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}

T = TypeVar("T")
R = TypeVar("R", bound=RunUsersCode)


class SettingError(ValueError):
    """A setting that cannot be used. The message has the problem, the value and a remedy."""


@dataclass(frozen=True)
class Settings:
    """How one test runs."""

    world_size: int
    backend: str
    #: Infinite if the limit is turned off.
    timeout: float | None = None
    fresh: bool = False
    init: bool = True
    check_collectives: bool = True
    check_sync: bool = False
    check_data: bool = False
    check_rng: bool = False
    device: str = "auto"
    env: RankEnvironment | None = None
    inject: tuple[Fault, ...] = ()
    seed: str = "rank"
    explore: bool = False
    explore_limit: int = DEFAULT_EXPLORE_LIMIT
    allow_network: bool = False
    allow_wandb: bool = False
    accept: tuple[str, ...] = ()
    #: Not compared, since a user's rule need not be hashable.
    rules: tuple[Rule, ...] = field(default=(), compare=False)
    local_parameters: tuple[str, ...] = ()
    #: Set for a run whose whole trace is wanted, although it may have no rules.
    is_recorded: bool = False
    #: Set for a run that a check repeats or kills, which also gets new processes.
    sandbox: Sandbox | None = None
    #: If set, the ranks import separately, with their "own" hash seeds or all with the "same".
    hash_seeds: str = ""
    #: Added to the time limit, for the stops that are forced on the ranks.
    extra_seconds: float = 0.0
    #: The checks that a marker or `ddp_group.using` names, and not just an option or a default.
    named: frozenset[str] = frozenset()
    #: Those that `using` names.
    named_by_using: frozenset[str] = frozenset()
    #: If given, the file that tells each rank what to do for `assert_same_training`.
    training_plan: str = ""

    @property
    def for_processes(self) -> "Settings":
        """These settings, without those that may change from one call on some ranks to the next."""
        varying = [*CHECKS, *CUMULATIVE, "is_recorded", "named", "named_by_using", "training_plan"]
        varying += ["timeout", "inject", "explore", "explore_limit"]
        return replace(self, **{name: getattr(Settings, name) for name in varying})

    @property
    def reaches_wandb(self) -> bool:
        """Whether the run has the user's own W&B settings. In a sandbox that takes both flags."""
        return self.allow_wandb and (self.sandbox is None or self.allow_network)

    def instruct(self, request: R) -> R:
        """Return the request, with what these settings ask of the user's code in a rank."""
        faults = [[fault.kind, fault.step, fault.rank] for fault in self.inject]
        return replace(
            request, checks=self.checks, faults=faults, accept=list(self.accept), seed=self.seed
        )

    @property
    def checks(self) -> dict[str, list[str]]:
        """Map each check that the ranks must record for to the arguments of its recorder."""
        found: dict[str, list[str]] = {name: [] for name in CHECKS if getattr(self, name)}
        if self.check_sync:
            found["check_sync"] = list(self.local_parameters)
        if self.rules or self.is_recorded:
            found["rules"] = []
        return found | ({"same_training": [self.training_plan]} if self.training_plan else {})


@dataclass(frozen=True)
class Options:
    """What the command line and the ini file say."""

    world_sizes: tuple[int, ...] = (2,)
    #: For `ddp_group`, whose ranks are all on one node however many a launcher has.
    driven_sizes: tuple[int, ...] = (2,)
    backends: tuple[str, ...] = ("auto",)
    timeout: float | None = None
    start_method: str = "auto"
    fresh: bool = False
    max_world_size: int = 64
    check_sync: bool = False
    check_data: bool = False
    check_rng: bool = False
    device: str = "auto"
    seed: str = "rank"
    explore: bool = False
    explore_limit: int = DEFAULT_EXPLORE_LIMIT
    allow_network: bool = False
    allow_wandb: bool = False
    accept: tuple[str, ...] = ()
    #: The one order to force, in place of exploring.
    replay_order: Order | None = None
    #: The only rank that gets a debugger's prompt.
    debug_rank: int | None = None
    #: The folder for the timelines of failed tests, if they are wanted.
    timeline: str = ""
    #: Every test runs on ranks, unless it has the `no_ddp` marker.
    all_tests: bool = False
    strict: bool = False
    require_gpus: bool = False
    share_gpu: bool = False
    gpu_wait: float = 1800.0
    node_wait: float = 120.0
    #: Regression cases also run on their old releases, which are kept in this folder if given.
    releases: bool = False
    release_cache: str = ""
    #: Not below TMPDIR, which schedulers give each job its own of.
    lease_dir: str = "/tmp/pytest-ddp-gpus"


def variants(
    options: Options, arguments: Mapping[str, Any], *, driven: bool = False
) -> list[Settings]:
    """Return the settings of each run of a test with these marker arguments."""
    chosen = parse_arguments(arguments, options.max_world_size)
    sizes = chosen.pop("world_size", options.driven_sizes if driven else options.world_sizes)
    backends = chosen.pop("backend", options.backends)
    names = (
        *CHECKS,
        *_PERMISSIONS,
        "timeout",
        "fresh",
        "device",
        "seed",
        "explore",
        "explore_limit",
    )
    shared = {name: getattr(options, name) for name in names}
    shared["named"] = _NAMEABLE.intersection(chosen)
    _require_known_codes("accept", chosen.get("accept", ()), has_rules=bool(chosen.get("rules")))
    chosen["accept"] = options.accept + chosen.get("accept", ())
    return [
        _coherent(Settings(size, backend, **shared | chosen))
        for backend in backends
        for size in sizes
    ]


def override(settings: Settings, arguments: Mapping[str, Any], limit: int) -> Settings:
    """Return `settings` with the arguments of `ddp_group.using` applied."""
    chosen = parse_arguments(arguments, limit)
    for name in {"world_size", "backend"} & chosen.keys():
        if len(chosen[name]) > 1:
            raise SettingError(
                f"{name} takes one value here, got {arguments[name]!r}; "
                "to run at several, put the list in the test's ddp marker"
            )
        chosen[name] = chosen[name][0]
    named = _NAMEABLE.intersection(chosen)
    has_rules = bool(settings.rules or chosen.get("rules"))
    _require_known_codes("accept", chosen.get("accept", ()), has_rules=has_rules)
    chosen |= {name: getattr(settings, name) + chosen.get(name, ()) for name in CUMULATIVE}
    chosen |= {"named": settings.named | named, "named_by_using": named}
    return _coherent(replace(settings, **chosen))


def merged(wider: Mapping[str, Any], closer: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of two markers together. The closer wins, unless their values add up."""
    added = {
        n: [*_listed(wider[n]), *_listed(closer[n])]
        for n in CUMULATIVE
        if n in wider and n in closer
    }
    return {**wider, **closer, **added}


def _coherent(settings: Settings) -> Settings:
    """Return the settings if they do not contradict each other."""
    if settings.env is not None and settings.env.world_size != settings.world_size:
        raise SettingError(
            f"world_size is {settings.world_size}, but env={settings.env!r} has "
            f"{settings.env.world_size} ranks; leave world_size out"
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
    parsers: dict[str, Callable[[str, Any], Any]] = {
        "world_size": lambda name, value: _each(name, value, lambda v: world_size(name, v, limit)),
        "backend": lambda name, value: _each(name, value, lambda v: backend(name, v)),
        "timeout": time_limit,
        "fresh": _flag,
        "init": _flag,
        "check_collectives": _flag,
        **dict.fromkeys(CHECKS, _flag),
        "device": lambda name, value: one_of(name, value, DEVICES),
        "env": _environment,
        "inject": _faults,
        "seed": lambda name, value: one_of(name, value, SEED_MODES),
        "explore": _flag,
        "explore_limit": count,
        **dict.fromkeys(_PERMISSIONS, _flag),
        "accept": finding_codes,
        "rules": _rules,
        "local_parameters": _texts,
    }
    for name in arguments.keys() - parsers.keys():
        raise SettingError(
            f"unknown argument {name!r}{_did_you_mean(name, parsers)}; "
            f"the arguments are {', '.join(parsers)}"
        )
    parsed = {name: parsers[name](name, value) for name, value in arguments.items()}
    if env := parsed.get("env"):
        parsed.setdefault("world_size", (world_size("the size of env", env.world_size, limit),))
    return parsed


def world_sizes(source: str, text: str, limit: int) -> tuple[int, ...]:
    """Read a list of world sizes. Here and below, `source` names the setting in an error."""
    return _each(source, _split(text), lambda v: world_size(source, number(v, int), limit))


def backends(source: str, text: str) -> tuple[str, ...]:
    """Read a list of backends, in which the parts that name a device make one together."""
    words = _split(text)
    compound = ",".join(word for word in words if ":" in word)
    return _each(source, [compound if ":" in w else w for w in words], lambda v: backend(source, v))


def backend(source: str, value: object) -> str:
    """Read a backend, or one for each type of device, as in torch's `cpu:gloo,cuda:nccl`."""
    if not (isinstance(value, str) and ":" in value):
        return one_of(source, value, BACKENDS)
    parts = sorted(part.strip() for part in value.lower().split(","))
    devices = {part.partition(":")[0] for part in parts}
    if not set(parts) <= set(_DEVICE_BACKENDS) or len(devices) < len(parts):
        raise SettingError(
            f"{source} must give each device one backend, out of {', '.join(_DEVICE_BACKENDS)}; "
            f"got {value!r}"
        )
    return ",".join(parts)


def count(source: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise SettingError(f"{source} must be a whole number of at least 1, got {value!r}")
    return value


def rank(source: str, text: str) -> int | None:
    """Read the number of a rank, if one is given."""
    if text and not text.strip().isdecimal():
        raise SettingError(f"{source} must be the number of a rank, from 0, got {text!r}")
    return int(text) if text else None


def order(source: str, code: str) -> Order | None:
    """Read the code of an order, if one is given."""
    found = watch.parse_order(code)
    if code and found is None:
        raise SettingError(
            f"{source} must be the code of an order, got {code!r}; copy it from the last line of "
            "the report on a race"
        )
    return found


def world_size(source: str, value: object, limit: float = math.inf) -> int:
    value = count(source, value)
    if value > limit:
        raise SettingError(
            f"{source} is {value}, past the limit of {limit} ranks; if this machine can take "
            f"that many processes, pass --ddp-max-world-size={value}"
        )
    return value


def seconds(source: str, value: object) -> float:
    """Read a time above zero: a number of seconds, or a text such as `30s`, `2m` or `1h`."""
    read = _as_seconds(value)
    if read is None or not 0 < read < math.inf:
        raise SettingError(f"{source} must be a number of seconds above 0, got {value!r}")
    return read


def time_limit(source: str, value: object) -> float:
    """Read a time as `seconds` does. Zero turns the limit off, as it does for pytest-timeout."""
    read = _as_seconds(value)
    if read is None or not 0 <= read < math.inf:
        raise SettingError(
            f"{source} must be a number of seconds, or 0 for no limit, got {value!r}"
        )
    return read or math.inf


def _as_seconds(value: object) -> float | None:
    if isinstance(value, str):
        text = value.strip().lower()
        amount = text.rstrip(string.ascii_lowercase)
        factor, read = _SECONDS_PER_UNIT.get(text[len(amount) :] or "s"), number(amount, float)
        return None if factor is None or isinstance(read, str) else read * factor
    return float(value) if isinstance(value, int | float) and not isinstance(value, bool) else None


def one_of(source: str, value: object, allowed: tuple[str, ...]) -> str:
    """Return the allowed word that `value` spells, in any letter case."""
    word = value.strip().lower() if isinstance(value, str) else ""
    word = _OTHER_SPELLINGS.get(word, word)
    if word not in allowed:
        raise SettingError(
            f"{source} must be one of {', '.join(allowed)}, "
            f"got {value!r}{_did_you_mean(str(value).lower(), allowed)}"
        )
    return word


def number(text: str, kind: Callable[[str], float]) -> float | str:
    """Return the number in `text`, or the text itself for the next check to quote."""
    try:
        return kind(text)
    except ValueError:
        return text


def finding_codes(source: str, value: object) -> tuple[str, ...]:
    """Read the codes to accept. Each text may hold several."""
    return tuple(code for text in _texts(source, value) for code in text.replace(",", " ").split())


def require_known_option_codes(options: Options, tests: Iterable[Settings]) -> None:
    has_rules = bool(options.accept) and any(settings.rules for settings in tests)
    _require_known_codes("--ddp-accept", options.accept, has_rules=has_rules)


def _require_known_codes(source: str, accepted: Iterable[str], *, has_rules: bool) -> None:
    """A user's rule does not declare its codes, so beside one only a likely typo is refused."""
    for code in accepted:
        if code in codes.FATAL:
            raise SettingError(
                f"{source} cannot take {code!r}, since the ranks cannot go on after that fault; "
                "expect it with pytest.raises(RankError) around ddp_group.run, or with xfail"
            )
        is_typo = difflib.get_close_matches(code.lower(), codes.ACCEPTABLE, cutoff=0.85)
        if code not in codes.ACCEPTABLE and (is_typo or not has_rules):
            nearest = difflib.get_close_matches(code.lower(), codes.ACCEPTABLE, n=1, cutoff=0)[0]
            raise SettingError(
                f"{source} has the unknown code {code!r} (did you mean {nearest!r}?); a report "
                "shows each finding's code in brackets. A code of your own needs its rule in rules="
            )


def _listed(value: object) -> list[Any]:
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    return [] if value is None else [value]


def _texts(source: str, value: object) -> tuple[str, ...]:
    if not all(isinstance(text, str) for text in _listed(value)):
        raise SettingError(f"{source} must be a list of strings, got {value!r}")
    return tuple(_listed(value))


def _rules(source: str, value: object) -> tuple[Rule, ...]:
    if not all(map(callable, _listed(value))):
        raise SettingError(
            f"{source} must be a list of functions that take a trace and yield findings, got "
            f"{value!r}; pass each uncalled"
        )
    return tuple(_listed(value))


def _flag(source: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise SettingError(f"{source} must be True or False, got {value!r}")
    return value


def _environment(source: str, value: object) -> RankEnvironment | None:
    if value is not None and not isinstance(value, RankEnvironment):
        raise SettingError(
            f"{source} must be a RankEnvironment, such as "
            f"pytest_ddp.strategies.RankEnvironment('srun', [2, 2]), got {value!r}"
        )
    return value


def _faults(source: str, value: object) -> tuple[Fault, ...]:
    faults = tuple(value) if isinstance(value, list | tuple) else () if value is None else (value,)
    if not all(isinstance(fault, Fault) for fault in faults):
        raise SettingError(
            f"{source} must be a Fault or a list of them, such as "
            f"pytest_ddp.Fault('SIGTERM', step=3, rank=1), got {value!r}"
        )
    return faults


def _each(source: str, value: object, parse: Callable[[Any], T]) -> tuple[T, ...]:
    """Parse one value or each of a list, and drop repeats."""
    values = value if isinstance(value, list | tuple | range) else [value]
    if not values:
        raise SettingError(f"{source} needs at least one value, got {value!r}")
    return tuple(dict.fromkeys(map(parse, values)))


def _split(text: str) -> list[str]:
    return text.replace(",", " ").split() or [text]


def _did_you_mean(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""
