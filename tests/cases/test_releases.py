"""These tests cover the cache, the sandbox and the table of old releases, with toy wheels.

No test contacts anything but a server of its own. An outside address appears only as data, or in an
audit event that is raised by hand.
"""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import zipfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
from filelock import FileLock
from harness import clean_environ, is_running, wait_for

from pytest_ddp import OldRelease
from pytest_ddp._cases.declaration import shim_sources
from pytest_ddp._cases.releases import cache, supervisor
from pytest_ddp._cases.releases.sandbox import open_sandbox
from pytest_ddp._common import socket_guard

#: The one module of each toy wheel. toy 1.0 has a bug, which 1.1 fixes.
SOURCES = {
    ("toy", "1.0"): "import toy_helper\ndef half(n): return toy_helper.ONE / (n - n)",
    ("toy", "1.1"): "def half(n): return n / 2",
    ("toy_helper", "0.3"): "",
}
CASE = """
    import os
    import pytest
    from pytest_ddp import OldRelease

    def add_one(module):
        module.ONE = 1

    OLD = OldRelease("1.0", needs=["toy-helper<1"], shims={"toy_helper": add_one})
    pytestmark = pytest.mark.ddp_case(
        report="https://example.com/1", package="toy", affected="1.0", fixed="1.1",
        releases=[OLD, "1.1", "7"],
    )

    def test_half(ddp_case, pytestconfig):
        import toy
        assert pytestconfig.getoption("--flavour") == "plain"
        with ddp_case.reproduces(ZeroDivisionError, match="division"):
            assert toy.half(4) == 2

    @pytest.mark.ddp_case(affected="==1.0", fixed="1.0.1", releases=["1.1"])
    def test_returned(ddp_case):
        with ddp_case.reproduces(KeyError, match="gone"):
            {}["gone"]

    def test_deselected():
        assert False
"""


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """Build a wheel for each entry of `SOURCES`, and return their folder."""
    folder = tmp_path_factory.mktemp("wheels")
    for (name, version), source in SOURCES.items():
        info = f"{name}-{version}.dist-info"
        with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", source)
            wheel.writestr(
                f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            )
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{info}/RECORD", "")
    return folder


@pytest.fixture(autouse=True)
def _offline_pip(monkeypatch, wheels):
    """Make pip install from the toy wheels, and from nowhere else."""
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(wheels))


def run_python(sandbox, source):
    """Run Python source in the sandbox, require it to succeed, and return its output."""
    result = sandbox.run([sys.executable, "-c", textwrap.dedent(source)], 120, sandbox.scratch)
    assert result.code == 0, result.output
    return result.output


@pytest.mark.slow
def test_a_case_runs_on_each_release_that_it_names(project):
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    arguments = "-pddp", "-pxdist", "--flavour=plain", "-knot deselected", "--junitxml=out.xml"
    project.write("test_halving.py", CASE)
    project.write("conftest.py", "def pytest_addoption(parser): parser.addoption('--flavour')")
    run = project.run(*arguments, env=env)
    assert set(run.results) == {"test_half", "test_returned"}, run.output
    assert not (project.path / ".pytest_cache" / "d").exists()

    run = project.run(*arguments, "--ddp-releases", "-n", "1", env=env)
    run.expect("toy==1.0", "passed")
    run.expect("toy==1.1", "failed", "test_returned: Failed: the bug is back in toy 1.1")
    run.expect("toy==7", "failed", "could not install toy==7", "No matching distribution")
    table = run.output.partition("regression cases")[2].splitlines()[2:8]
    assert [re.split(r"\s{2,}", line) for line in table] == [
        ["halving", "toy -", "skipped: toy is not installed"],
        ["halving", "toy 1.0", "reproduces"],
        ["halving", "toy 1.1", "fixed"],
        ["halving", "toy 7", "FAILED: toy==7"],
        ["returned", "toy -", "skipped: toy is not installed"],
        ["returned", "toy 1.1", "FAILED: the bug is back"],
    ]
    assert "toy==1.0" in (project.path / "out.xml").read_text()

    run = project.run(*arguments, "--ddp-only-release=*1.0", env=env | {"PIP_FIND_LINKS": ""})
    run.expect_all_passed()
    assert set(run.results) == {"toy==1.0"}

    run = project.run(*arguments, "--ddp-only-release=toy==2", env=env)
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert "matches no release; the tests name toy==1.0, toy==1.1, toy==7" in run.output


@pytest.mark.slow
def test_an_install_survives_a_kill_and_a_race(tmp_path, monkeypatch):
    """An install that was killed is done again, and only once by three concurrent callers.

    The first pip hangs until it is killed: it waits for a page of links that this test's server
    never sends.
    """
    source = "import sys, pathlib; from pytest_ddp._cases.releases import cache; "
    source += "cache.install(pathlib.Path(sys.argv[1]), ['toy==1.1'])"
    with socket.create_server(("127.0.0.1", 0)) as server:
        links = {"PIP_FIND_LINKS": f"http://127.0.0.1:{server.getsockname()[1]}/", "no_proxy": "*"}
        first = subprocess.Popen([sys.executable, "-c", source, tmp_path], env=clean_environ(links))
        try:
            server.settimeout(120)
            with server.accept()[0]:
                descendants = psutil.Process(first.pid).children(recursive=True)
                first.kill()
                wait_for(lambda: not any(map(is_running, descendants)))
        finally:
            first.kill()
            first.wait()
    assert len(descendants) == 2
    assert [path for path in tmp_path.iterdir() if path.is_dir() and "partial" in path.name]

    installs = []

    def record_and_run(*args):
        installs.append(args)
        return supervisor.run(*args)

    monkeypatch.setattr(cache, "run", record_and_run)
    with ThreadPoolExecutor(3) as threads:
        (folder,) = set(threads.map(lambda _: cache.install(tmp_path, ["toy==1.1"]), range(3)))
    assert len(installs) == 1
    assert (folder / "toy.py").exists()
    assert [path for path in tmp_path.iterdir() if path.is_dir()] == [folder]


def test_a_locked_or_unwritable_cache_gives_a_clear_error(tmp_path):
    held = FileLock(tmp_path / f"{cache._folder_name(['toy'])}.lock")
    with held, pytest.raises(supervisor.ReleaseError, match="another process has held"):
        cache.install(tmp_path, ["toy"], timeout=0.05)
    (tmp_path / "file").touch()
    with pytest.raises(supervisor.ReleaseError, match="cannot write to the cache"):
        cache.install(tmp_path / "file", ["toy"])


@pytest.mark.parametrize(
    ("host", "allowed"),
    [
        *((host, True) for host in ("127.0.0.1", "127.9.9.9", "::1", "::ffff:127.0.0.1")),
        *((host, True) for host in ("localhost", b"localhost")),
        *((host, False) for host in ("192.0.2.1", "2001:db8::1", "::ffff:192.0.2.1")),
        *((host, False) for host in ("example.com", "localhost.example.com", b"example.com")),
    ],
)
def test_the_guard_allows_only_loopback_hosts(host, allowed):
    internet = SimpleNamespace(family=socket.AF_INET)
    for event, arguments in {
        **dict.fromkeys(("connect", "sendto", "sendmsg"), (internet, (host, 80))),
        **dict.fromkeys(("getaddrinfo", "gethostbyname", "gethostbyaddr"), (host,)),
        "getnameinfo": ((host, 80),),
    }.items():
        refused = socket_guard.outside_host(f"socket.{event}", arguments)
        assert refused == (None if allowed else os.fsdecode(host))


def test_the_socket_guard_applies_in_a_child_process():
    """The guard refuses 0.0.0.0, which is safe to try as it leads to the test's own server."""
    probe = """
        import pytest, socket, sys
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
            socket.create_connection(("localhost", port)).close()
            with pytest.raises(ConnectionRefusedError, match="loopback only"):
                socket.socket().connect(("0.0.0.0", port))
        with pytest.raises(socket.gaierror, match="loopback only"):
            sys.audit("socket.getaddrinfo", "example.com", 443, 0, 0, 0)
    """
    with open_sandbox([], {}) as sandbox:
        child = [sys.executable, "-c", textwrap.dedent(probe)]
        run_python(sandbox, f"import subprocess; subprocess.run({child!r}, check=True)")
        assert sandbox.refused_hosts == ["'0.0.0.0'", "'example.com'"]


def test_the_network_namespace_isolates_without_the_socket_guard():
    """`python -I` ignores PYTHONPATH, and so runs without the sandbox's `sitecustomize`."""
    with socket.create_server(("127.0.0.1", 0)) as server, open_sandbox([], {}) as sandbox:
        probe = f"""
            import json, os, socket
            print(json.dumps([
                {supervisor.IN_NAMESPACE!r} in os.environ,
                socket.socket().connect_ex({server.getsockname()!r}) == 0,
            ]))
        """
        command = [sys.executable, "-I", "-c", textwrap.dedent(probe)]
        in_namespace, connected = json.loads(sandbox.run(command, 120, sandbox.scratch).output)
    assert connected != in_namespace
    if not in_namespace:
        pytest.skip("this system grants no network namespace")


def test_the_sandbox_hides_the_users_home_and_settings(tmp_path, monkeypatch):
    for name in ("HOME", "XDG_CONFIG_HOME", "NETRC", "WANDB_DIR", "HTTPS_PROXY", "ftp_proxy"):
        monkeypatch.setenv(name, str(tmp_path))
    with open_sandbox([], {}) as sandbox:
        source = """
            import json, os, pathlib
            (pathlib.Path.home() / ".netrc").touch()
            print(json.dumps(dict(os.environ)))
        """
        environ = json.loads(run_python(sandbox, source))
    assert str(tmp_path) not in environ.values()
    assert environ["HTTPS_PROXY"].startswith("http://127.0.0.1:")
    assert not list(tmp_path.iterdir())
    assert not sandbox.scratch.exists()


def test_shims_run_once_after_the_import_and_keep_the_users_sitecustomize(tmp_path, monkeypatch):
    def count(module: SimpleNamespace):
        module.shimmed = getattr(module, "shimmed", 0) + 1

    (tmp_path / "sitecustomize.py").write_text("import sys; sys.theirs = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    shims = dict.fromkeys(("sys", "xml.dom", "absent"), count)
    with open_sandbox([], shim_sources(OldRelease("1", shims=shims))) as sandbox:
        source = """
            import importlib.util, sys
            assert "xml.dom" not in sys.modules and importlib.util.find_spec("absent") is None
            import xml.dom.minidom
            print(sys.shimmed, xml.dom.shimmed, sys.theirs)
        """
        assert run_python(sandbox, source) == "1 1 True\n"


def test_a_shim_that_fails_stops_the_process():
    def broken(module):
        raise ValueError(f"no use for {module.__name__}")

    with open_sandbox([], shim_sources(OldRelease("1", shims={"sys": broken}))) as sandbox:
        result = sandbox.run([sys.executable, "-c", "pass"], 120, sandbox.scratch)
    assert result.code == 1
    assert 'raise ValueError(f"no use for {module.__name__}")' in result.output


def test_no_process_outlives_a_supervised_command():
    daemon = "import subprocess as s; print(s.Popen(['sleep', '600'], start_new_session=True).pid)"
    result = supervisor.run([sys.executable, "-c", daemon], 120)
    assert not psutil.pid_exists(int(result.output))
    result = supervisor.run(["sleep", "600"], 0.1)
    assert (result.code, result.ending) == (None, "did not end within 0.1 s")
    assert supervisor.run(["sh", "-c", "kill -9 $$"], 120).code == 128 + signal.SIGKILL
