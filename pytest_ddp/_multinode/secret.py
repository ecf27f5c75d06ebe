"""The secret that the processes of a launch share: a variable, or else a file of the user's."""

import os
import secrets
import stat
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

SECRET_VARIABLE = "PYTEST_DDP_SECRET"
_OR_EXPORT = f"or export one long random {SECRET_VARIABLE} to all processes"
_SHORTEST_KEY = 32


class SecretError(Exception):
    """There is no key file that is safe to use."""


@dataclass(frozen=True)
class Secret:
    """What a process must know to take part in a launch."""

    value: bytes = field(repr=False)
    #: The variable's name, or the file's path.
    origin: str


def take_secret() -> Secret:
    """Return the secret. The variable is removed, so that no test can print it into a report."""
    if value := os.environ.pop(SECRET_VARIABLE, ""):
        return Secret(os.fsencode(value), SECRET_VARIABLE)
    path = _config_folder() / "pytest-ddp" / "key"
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _check_folder(path.parent)
        if not os.path.lexists(path):
            _create(path)
        return Secret(_read(path), str(path))
    except OSError as error:
        raise SecretError(
            f"cannot use the key file {path} ({error.strerror}); set XDG_CONFIG_HOME to a folder "
            f"of yours that all nodes share, {_OR_EXPORT}"
        ) from None


def _config_folder() -> Path:
    if os.path.isabs(chosen := os.environ.get("XDG_CONFIG_HOME", "")):
        return Path(chosen)
    home = os.path.expanduser("~")
    if not (os.path.isabs(home) and os.path.isdir(home)):
        raise SecretError(
            f"a launch keeps its key in the home folder, and {home} is no folder; set HOME or "
            f"XDG_CONFIG_HOME to a folder of yours that all nodes share, {_OR_EXPORT}"
        )
    return Path(home, ".config")


def _create(path: Path) -> None:
    """Make a random key, unless another process is quicker.

    A link appears whole and replaces nothing, on NFS too, so all processes read the same key.
    """
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix="new-key-") as draft:
        print(secrets.token_hex(32), file=draft, flush=True)
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            os.link(draft.name, path)


def _check_folder(folder: Path) -> None:
    """Refuse a folder in which another user could swap the key."""
    status = folder.stat()
    if status.st_uid not in (os.geteuid(), 0):
        raise SecretError(
            f"the key's folder {folder} belongs to user {status.st_uid}; set XDG_CONFIG_HOME to a "
            f"folder of yours, {_OR_EXPORT}"
        )
    if status.st_mode & 0o022:
        raise SecretError(
            f"other users may write the key's folder {folder} "
            f"(mode {stat.S_IMODE(status.st_mode):04o}); run chmod 700 on it, {_OR_EXPORT}"
        )


def _read(path: Path) -> bytes:
    # Without O_NONBLOCK, opening a named pipe would wait for ever.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        key = file.read().strip() if stat.S_ISREG(status.st_mode) else b""
    if status.st_uid != os.geteuid():
        problem = f"belongs to user {status.st_uid}"
    elif status.st_mode & 0o077:
        problem = f"is open to other users (mode {stat.S_IMODE(status.st_mode):04o}, not 0600)"
    elif len(key) < _SHORTEST_KEY:
        problem = f"holds {len(key)} characters, and a key has at least {_SHORTEST_KEY}"
    else:
        return key
    raise SecretError(
        f"the key file {path} {problem}; delete it to have a new one made, {_OR_EXPORT}"
    )
