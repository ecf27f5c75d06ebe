"""Reading one setting from the command line or the ini file, in the ways that people type it.

pytest hands over an ini file's value with its quotes, brackets and trailing comment, and refuses
a TOML value of another type than the key's. So values are taken raw, and tidied here.
"""

import os
import re

import pytest

from pytest_ddp._compat import pytest as compat
from pytest_ddp._config.settings import SettingError

_YES = ("true", "yes", "on", "1")
_NO = ("false", "no", "off", "0", "none", "null", "")
#: A quoted text, in which `#` and `;` are ordinary characters, or else a comment.
_QUOTED_OR_COMMENT = re.compile(r"""(?<!\w)("[^"\n]*"|'[^'\n]*')|(?<!\S)[#;].*""")
_QUOTED = re.compile(r"""(["'])(.*)\1""")


def key(name: str) -> str:
    """Return the ini key of the option `--ddp-NAME`."""
    return "ddp_" + name.replace("-", "_")


def text(config: pytest.Config, name: str, default: str) -> tuple[str, str]:
    """Return the option or the ini key that gave a value, and its words. Commas join a list."""
    source, items = _items(config, name)
    if items == [""]:
        return source, default
    return source, ",".join(re.sub("[\"']", "", item) for item in items)


def flag(config: pytest.Config, name: str) -> bool:
    if config.getoption(key(name)):
        return True
    source, word = text(config, name, "")
    if word.lower() not in (*_YES, *_NO, "y", "t", "n", "f"):
        raise SettingError(f"{source} must be true or false, got {word!r}")
    return word.lower() in (*_YES, "y", "t")


def folder(config: pytest.Config, name: str) -> str:
    """Return an absolute path, or "" if no folder is named. Nothing is made yet.

    A relative path in an ini file starts from pytest's root folder.
    """
    source, items = _items(config, name)
    path = "\n".join(items)
    if path.lower() in _NO:
        return ""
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
    source, value = f"--ddp-{name}", config.getoption(key(name))
    if not isinstance(value, str):
        source = key(name)
        value, is_from_file = compat.ini_value(config, source)
        if is_from_file and config.inipath and config.inipath.suffix != ".toml":
            value = _QUOTED_OR_COMMENT.sub(lambda found: found[1] or "", str(value))
    if isinstance(value, list):
        return source, [str(item) for item in value]
    typed = "" if value is None else _unquoted(str(value))
    if typed[:1] + typed[-1:] in ("[]", "()"):
        return source, [_unquoted(item) for item in typed[1:-1].split(",") if item.strip()]
    return source, [typed]


def _unquoted(typed: str) -> str:
    found = _QUOTED.fullmatch(typed.strip())
    return found[2] if found else typed.strip()
