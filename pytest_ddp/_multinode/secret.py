"""The secret that the processes of a launch share, and the TLS certificate that it gives.

The secret is a variable, or else a file of the user's. Before Python 3.13, `ssl` cannot
authenticate by a shared secret. So each process derives the same key from it, signs the same
certificate with that, and trusts no other.
"""

import hashlib
import os
import secrets
import stat
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from pytest_ddp._protocol.cluster import Credentials

_VARIABLE = "PYTEST_DDP_SECRET"
_OR_EXPORT = f"or export one long random {_VARIABLE} to all processes"
_SHORTEST_KEY = 32


class JoinError(Exception):
    """The processes of a launch cannot join into one run."""


@dataclass(frozen=True)
class Secret:
    """What a process must know to take part in a launch."""

    value: bytes = field(repr=False)
    #: The variable's name, or the file's path.
    origin: str

    @property
    def remedy(self) -> str:
        """What to do if another process has a different secret."""
        share = f"Copy {self.origin} from one node to all others, with mode 0600, {_OR_EXPORT}"
        if self.origin == _VARIABLE:
            share = f"Export the same {_VARIABLE} to all processes"
        return f"{share}. If that is done, the peer is of another launch; change MASTER_PORT"


def take_secret() -> Secret:
    """Return the secret. The variable is removed, so that no test can print it into a report."""
    if value := os.environ.pop(_VARIABLE, ""):
        return Secret(os.fsencode(value), _VARIABLE)
    path = _config_folder() / "pytest-ddp" / "key"
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _check_folder(path.parent)
        if not os.path.lexists(path):
            _create(path)
        return Secret(_read(path), str(path))
    except OSError as error:
        raise JoinError(
            f"cannot use the key file {path} ({error.strerror}); set XDG_CONFIG_HOME to a folder "
            f"of yours that all nodes share, {_OR_EXPORT}"
        ) from None


def _config_folder() -> Path:
    if os.path.isabs(chosen := os.environ.get("XDG_CONFIG_HOME", "")):
        return Path(chosen)
    home = os.path.expanduser("~")
    if not (os.path.isabs(home) and os.path.isdir(home)):
        raise JoinError(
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
        raise JoinError(
            f"the key's folder {folder} belongs to user {status.st_uid}; set XDG_CONFIG_HOME to a "
            f"folder of yours, {_OR_EXPORT}"
        )
    if status.st_mode & 0o022:
        raise JoinError(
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
    raise JoinError(
        f"the key file {path} {problem}; delete it to have a new one made, {_OR_EXPORT}"
    )


def derive_credentials(secret: Secret, launch_name: str) -> Credentials:
    """Return credentials that are equal in all processes, since Ed25519 is deterministic."""
    # Every run imports this module, and only one under a launcher gets here.
    from cryptography import x509
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    # scrypt makes it costly to guess a short secret from the certificate.
    salt = f"pytest-ddp {launch_name}".encode()
    key = Ed25519PrivateKey.from_private_bytes(
        hashlib.scrypt(secret.value, salt=salt, n=1 << 14, r=8, p=1, dklen=32)
    )
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "pytest-ddp")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=1,
        # Valid whatever a node's clock says.
        not_valid_before=datetime(1970, 1, 1),
        not_valid_after=datetime(9999, 12, 31),
    ).sign(key, algorithm=None)
    pem = serialization.Encoding.PEM
    return Credentials(
        certificate.public_bytes(pem).decode(),
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )
