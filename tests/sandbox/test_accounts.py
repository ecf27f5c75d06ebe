"""Ranks do not reach the user's W&B account, nor do repeated runs reach other hosts."""

import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from harness import described_tests, expect_as_described

from pytest_ddp._common.environment import NOWHERE, WANDB_QUIET
from pytest_ddp._sandbox.wandb_account import offline_unless_set
from pytest_ddp._wandb.handle import WandbServer
from pytest_ddp._wandb.server.transport import MockServer

CASES = described_tests("outside")
COMMIT = "0" * 40


@pytest.fixture(scope="module")
def seen(new_project):
    """Run the scenario as a user who is logged in, and return what the two servers have seen."""
    requests = Counter()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests[self.path] += 1
            self.send_response(200)
            self.end_headers()

    project, account = new_project().add("outside"), MockServer()
    project.write("hub/hub/models--some--model/refs/main", COMMIT)
    project.write(f"hub/hub/models--some--model/snapshots/{COMMIT}/weights", "the cached weights")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as other_host:
        threading.Thread(target=other_host.serve_forever).start()
        environ = WANDB_QUIET | {
            "WANDB_BASE_URL": account.url,
            "WANDB_MODE": "online",
            "WANDB_API_KEY": "the_users_key".ljust(40, "0"),
            "WANDB_DIR": str(project.path),
            "HOME": str(project.path / "home"),
            "HF_HOME": str(project.path / "hub"),
            "HF_ENDPOINT": f"http://0.0.0.0:{other_host.server_port}",
            "OTHER_HOSTS_PORT": str(other_host.server_port),
        }
        try:
            run = project.run("--ddp-strict", env=environ)
            runs = [one.name for one in WandbServer(account.url).runs]
        finally:
            other_host.shutdown()
            account.stop()
    return SimpleNamespace(project=project, run=run, runs=runs, requests=requests)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_scenario(seen, name):
    expect_as_described(seen.run, name, CASES[name])


@pytest.mark.slow
def test_the_account_has_only_the_runs_that_were_allowed(seen):
    assert seen.runs == ["allowed once", "allowed call", "by the test"]
    assert not list(seen.project.path.glob("wandb/offline-*"))
    assert not (seen.project.path / "home" / ".netrc").exists()


@pytest.mark.slow
def test_repeats_reach_another_host_only_if_allowed_and_the_report_says_so(seen):
    assert seen.requests.pop("/allowed") > 1
    assert seen.requests.pop("/curl", 1) == 1
    assert seen.requests == {"/python": 1, "/child": 1, "/download": 1}
    assert "The run was refused a connection to 0.0.0.0" in seen.run.output
    assert "its repeats found the first run's files in place" in seen.run.output


@pytest.mark.parametrize(
    ("own", "mode", "server"),
    [
        ({}, "offline", NOWHERE),
        ({"WANDB_MODE": "disabled"}, "disabled", NOWHERE),
        ({"WANDB_MODE": "online"}, "online", NOWHERE),
        ({"WANDB_BASE_URL": "http://localhost:1"}, "offline", NOWHERE),
        ({"WANDB_MODE": "online", "WANDB_BASE_URL": "http://localhost:1"}, "online", ":1"),
    ],
)
def test_a_server_of_the_tests_own_takes_a_mode_and_an_address(own, mode, server):
    at_start = {"WANDB_API_KEY": "secret", "WANDB_BASE_URL": "https://wandb.example"}
    environ = offline_unless_set(at_start | own, "folder", at_start)
    assert (environ["WANDB_MODE"], environ["WANDB_HTTPS_PROXY"]) == (mode, NOWHERE)
    assert environ["WANDB_BASE_URL"].endswith(server)
    assert "secret" not in environ.values()
