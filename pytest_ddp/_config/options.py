"""Declaring the options and their ini keys, and reading them in the ways that people type them.

pytest hands over an ini file's value with its quotes, brackets and trailing comment, and refuses
a TOML value of another type than the key's. So values are taken raw, and tidied here.
"""

import os
import re
from argparse import ArgumentError
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from pytest_ddp._compat import pytest as compat
from pytest_ddp._config import values
from pytest_ddp._config.keys import IS_RANK, LAUNCH, LAUNCH_PROBLEM, OPTIONS
from pytest_ddp._config.launch import Launch, detect, has_terminal
from pytest_ddp._config.settings import CUMULATIVE, OPTION_FIELDS, Options
from pytest_ddp._config.values import SettingError

#: By the option's name after `--ddp-`, the field of `Options` and its spec.
_OPTIONS = {
    spec.option or field.replace("_", "-"): (field, spec) for field, spec in OPTION_FIELDS.items()
}
_NUMBER_TYPES: dict[str, Callable[[str], float]] = {"N": int, "SECONDS": float}
_YES = ("true", "yes", "on", "1")
_NO = ("false", "no", "off", "0", "none", "null", "")
#: A quoted text, in which `#` and `;` are ordinary characters, or else a comment.
_QUOTED_OR_COMMENT = re.compile(r"""(?<!\w)("[^"\n]*"|'[^'\n]*')|(?<!\S)[#;].*""")
_QUOTED = re.compile(r"""(["'])(.*)\1""")
_CLASH = (
    "a conftest or another plugin has an option that clashes with pytest-ddp's {}; "
    "rename it, or turn pytest-ddp off with `-p no:ddp`"
)


def declare(parser: pytest.Parser) -> None:
    """Add each option, and an ini key of the same name."""
    group = parser.getgroup("ddp", "tests on several torch.distributed ranks")
    with _explaining_clash():
        for name, (field, spec) in _OPTIONS.items():
            option, text = f"--ddp-{name}", spec.help
            if spec.metavar:
                action = "append" if field in CUMULATIVE else "store"
                group.addoption(option, action=action, metavar=spec.metavar, help=text)
                parser.addini(_key(name), text, default=None)
            else:
                group.addoption(option, action="store_true", help=text)
                parser.addini(_key(name), text, type="bool", default=False)


def read(config: pytest.Config) -> None:
    """Put the options, and the launch if there is one, into the stash."""
    try:
        given = {field: _value(config, name) for name, (field, _) in _OPTIONS.items()}
        options = Options(**{field: value for field, value in given.items() if value is not None})
        launch = None if IS_RANK in config.stash else _detect(config, options.launcher)
        if launch is not None:
            config.stash[LAUNCH] = launch
        config.stash[OPTIONS] = _with_sizes(config, options, launch)
        _require_writable(*_text(config, "timeline"), options.timeline)
    except SettingError as error:
        raise pytest.UsageError(str(error)) from None


def virtual_gpus(config: pytest.Config) -> int:
    """Return how many the pytest process is to have. It can be asked before conftests load."""
    try:
        if _value(config, "device") == "virtual":
            return int(
                _value(config, "virtual-gpus") or max(2, *_value(config, "world-size") or [2])
            )
    except SettingError:
        pass  # `read` reports it.
    return 0


def any_is_set(config: pytest.Config) -> bool:
    """Say whether the command line or the ini file gives any option of the plugin."""

    def is_given(key: str) -> bool:
        return config.getoption(key) is not None or compat.ini_value(config, key)[0] is not None

    return any(
        is_given(_key(name)) if spec.metavar else _flag(config, name)
        for name, (_, spec) in _OPTIONS.items()
    )


def accepted_codes(config: pytest.Config) -> dict[str, tuple[str, ...]]:
    """Return the codes that the ini key and the option accept, by those names. They add up."""
    given = config.getoption("ddp_accept")
    texts = {"ddp_accept": _ini_items(config, "accept"), "--ddp-accept": given}
    return {
        source: values.finding_codes(source, _joined(items or ()))
        for source, items in texts.items()
    }


def explain_clashes(parser: pytest.Parser, manager: pytest.PytestPluginManager) -> None:
    """From now on, refuse a plugin or a conftest that declares an option of the same name."""
    register = manager.register

    def register_unless_clashing(plugin: object, name: str | None = None) -> str | None:
        with _explaining_clash():
            registered = register(plugin, name)
        if hasattr(plugin, "pytest_addoption"):
            _require_own_destinations(parser)
        return registered

    _require_own_destinations(parser)
    vars(manager)["register"] = register_unless_clashing


@contextmanager
def _explaining_clash() -> Iterator[None]:
    try:
        yield
    except (ArgumentError, ValueError) as error:
        is_clash = re.search("conflicting option|already (added|used)", str(error))
        if is_clash and (name := re.search(r"--ddp-[\w-]+", str(error))):
            raise pytest.UsageError(_CLASH.format(name[0])) from None
        raise


def _require_own_destinations(parser: pytest.Parser) -> None:
    """Refuse a second option with one of our names, or with the same place in `config.option`.

    pytest 9.2 notices both at once, and older releases later or never.
    """
    ours = {_key(name): f"--ddp-{name}" for name in _OPTIONS}
    seen: set[str] = set()
    for destination, spellings in compat.options_by_destination(parser):
        clashing = {ours.get(destination, ""), *spellings}.intersection(ours.values())
        for name in clashing & seen:
            raise pytest.UsageError(_CLASH.format(name))
        seen |= clashing


def _detect(config: pytest.Config, mode: str) -> Launch | None:
    """Read the launch. One that cannot be read is refused only once a test needs ranks."""
    try:
        return detect(os.environ, mode, at_terminal=has_terminal())
    except SettingError as error:
        if mode == "env":
            raise
        config.stash[LAUNCH_PROBLEM] = str(error)
        return None


def refuse(config: pytest.Config, marker: str, problems: str) -> None:
    """End the run with a usage error; in an xdist worker, where that would be a crash, fail it."""
    if not hasattr(config, "workerinput"):
        raise pytest.UsageError(problems)
    report = pytest.CollectReport(f"{marker} marker", "failed", problems, [])
    config.hook.pytest_collectreport(report=report)


def _value(config: pytest.Config, name: str) -> Any:
    """Return the value of the option `--ddp-NAME` or of its ini key; None for the default."""
    spec = _OPTIONS[name][1]
    if name == "accept":
        return sum(accepted_codes(config).values(), ())
    if not spec.metavar:
        return _flag(config, name)
    if spec.metavar == "FOLDER":
        return _folder(config, name)
    source, items = _items(config, name)
    if items == [""]:
        return None
    text, kind = _joined(items), _NUMBER_TYPES.get(spec.metavar)
    return spec.parse(source, values.number(text, kind) if kind else text)


def _with_sizes(config: pytest.Config, options: Options, launch: Launch | None) -> Options:
    """Check the world sizes against their limit. A launcher's size wins over the ini file's."""
    limit, sizes = max(launch.size if launch else 1, options.max_world_size), options.world_sizes
    values.require_within_limit(_items(config, "world-size")[0], max(sizes), limit)
    launched = (launch.size,) if launch and not config.getoption("ddp_world_size") else sizes
    driven = launched if launch and launch.on_one_node else sizes
    return replace(options, world_sizes=launched, driven_sizes=driven, max_world_size=limit)


def _require_writable(source: str, text: str, folder: str) -> None:
    """Refuse a folder that cannot be made now, and not when a test has failed."""
    if folder:
        existing = next(filter(os.path.lexists, (Path(folder), *Path(folder).parents)))
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            raise SettingError(
                f"{source} must be a folder that can be written to, got {text!r}, and {existing} "
                "is not one; name another"
            )


def _key(name: str) -> str:
    """Return the ini key of the option `--ddp-NAME`."""
    return "ddp_" + name.replace("-", "_")


def _text(config: pytest.Config, name: str) -> tuple[str, str]:
    """Return the option or the ini key that gave a value, and its words."""
    source, items = _items(config, name)
    return source, _joined(items)


def _joined(items: Iterable[str]) -> str:
    return re.sub("[\"']", "", ",".join(items))


def _flag(config: pytest.Config, name: str) -> bool:
    if config.getoption(_key(name)):
        return True
    source, word = _text(config, name)
    if word.lower() not in (*_YES, *_NO, "y", "t", "n", "f"):
        raise SettingError(f"{source} must be true or false, got {word!r}")
    return word.lower() in (*_YES, "y", "t")


def _folder(config: pytest.Config, name: str) -> str | None:
    """Return an absolute path, or None if no folder is named. Nothing is made yet.

    A relative path in an ini file starts from pytest's root folder.
    """
    source, items = _items(config, name)
    path = "\n".join(items)
    if path.lower() in _NO:
        return None
    if path.lower() in _YES or "\n" in path or path.startswith("{"):
        raise SettingError(
            f"{source} must be the path of one folder, got {', '.join(path.splitlines())!r}; "
            f"write a path such as build/{name}, or false for none"
        )
    start = config.invocation_params.dir if source.startswith("--") else config.rootpath
    # No shell has expanded `~` and variables in an ini file, or after `=`.
    expanded = os.path.expanduser(os.path.expandvars(path))
    if unset := re.search(r"\$\{?([A-Za-z_]\w*)", expanded):
        raise SettingError(f"{source} is {path!r}, but {unset[1]} is not set; set it, or drop it")
    return os.path.abspath(start / expanded)


def _items(config: pytest.Config, name: str) -> tuple[str, list[str]]:
    """Return the setting's source, and the items of its value. One that is not set has [""]."""
    early = getattr(config.known_args_namespace, _key(name), None)
    if isinstance(value := config.getoption(_key(name), None) or early, str):
        return f"--ddp-{name}", _split(value)
    return _key(name), _ini_items(config, name)


def _ini_items(config: pytest.Config, name: str) -> list[str]:
    value, is_from_file = compat.ini_value(config, _key(name))
    if is_from_file and config.inipath and config.inipath.suffix != ".toml":
        value = _QUOTED_OR_COMMENT.sub(lambda found: found[1] or "", str(value))
    return _split(value)


def _split(value: object) -> list[str]:
    if isinstance(value, list):
        return [str(item) for item in value]
    typed = "" if value is None else _unquoted(str(value))
    if typed[:1] + typed[-1:] in ("[]", "()"):
        return [_unquoted(item) for item in typed[1:-1].split(",") if item.strip()]
    return [typed]


def _unquoted(typed: str) -> str:
    found = _QUOTED.fullmatch(typed.strip())
    return found[2] if found else typed.strip()
