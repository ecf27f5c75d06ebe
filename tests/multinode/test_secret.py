"""Where a launch's secret comes from, and which key files are refused."""

import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_ddp._multinode.secret import JoinError, take_secret

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give a file away")


@pytest.fixture(autouse=True)
def key(tmp_path, monkeypatch):
    """Gives the place of the key in an empty home folder."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PYTEST_DDP_SECRET", "")
    monkeypatch.setenv("XDG_CONFIG_HOME", "relative, and so ignored")
    return tmp_path / ".config" / "pytest-ddp" / "key"


def test_all_who_start_at_once_get_one_private_key(key):
    barrier = threading.Barrier(16)

    def start(_):
        barrier.wait(60)
        return take_secret()

    with ThreadPoolExecutor(16) as pool:
        (secret,) = set(pool.map(start, range(16)))
    assert secret.value == key.read_bytes().strip()
    assert len(secret.value) == 64
    assert secret.value.decode() not in repr(secret)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (key, key.parent)] == [0o600, 0o700]
    assert list(key.parent.iterdir()) == [key]


def test_the_variable_wins_and_is_hidden_from_tests(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTEST_DDP_SECRET", "caf\udce9")
    assert take_secret().value == b"caf\xe9"
    assert "PYTEST_DDP_SECRET" not in os.environ
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda key: key.chmod(0o640), r"open to other users \(mode 0640.*delete it"),
        (lambda key: key.write_text("\n"), "holds 0 characters"),
        (lambda key: key.unlink() or os.mkfifo(key, 0o600), "holds 0 characters"),
        (lambda key: key.unlink() or key.symlink_to("nowhere"), "No such file"),
        (lambda key: key.parent.chmod(0o777), "may write the key's folder.*chmod 700"),
        pytest.param(lambda key: os.chown(key, 7, 7), "belongs to user 7", marks=needs_root),
        pytest.param(lambda key: os.chown(key.parent, 7, 7), "to user 7", marks=needs_root),
    ],
)
def test_an_unsafe_key_is_refused(key, spoil, problem):
    take_secret()
    spoil(key)
    with pytest.raises(JoinError, match=f"{problem}.*PYTEST_DDP_SECRET"):
        take_secret()


@pytest.mark.parametrize(("name", "path"), [("HOME", "absent"), ("XDG_CONFIG_HOME", "file")])
def test_no_usable_home(monkeypatch, tmp_path, name, path):
    (tmp_path / "file").touch()
    monkeypatch.setenv(name, str(tmp_path / path))
    with pytest.raises(JoinError, match=f"{path}.*XDG_CONFIG_HOME.*PYTEST_DDP_SECRET"):
        take_secret()
    assert not (tmp_path / "absent").exists()
