"""Tests that try to reach the user's W&B account, or another host.

The test that runs this file plays both. To the sandbox 0.0.0.0 is another host, and to the kernel
it is this one.
"""

import os
import shutil
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
import torch.distributed as dist
import wandb
from huggingface_hub import hf_hub_download

from pytest_ddp.checks import assert_survives_preemption

PORT = int(os.environ.get("OTHER_HOSTS_PORT", 0))
LOG = "import wandb; wandb.init(name={!r}, mode='online').finish()"


def log_online(name):
    if dist.get_rank() == 0:
        with wandb.init(name=name, mode="online") as run:
            run.log({"loss": 1})


def fetch(name):
    urllib.request.urlopen(f"http://0.0.0.0:{PORT}/{name}", timeout=60).close()


def test_sound_online_in_a_test(ddp):
    assert "the_users_key" not in str(os.environ)
    wandb.login(key="k" * 40)
    log_online("test")


def test_sound_online_in_a_function(ddp_group, monkeypatch):
    monkeypatch.setenv("WANDB_BASE_URL", os.environ["WANDB_BASE_URL"] + "/")
    ddp_group.run(log_online, "function")


@pytest.mark.ddp(world_size=1)
def test_sound_online_in_a_script(ddp_group, tmp_path):
    (tmp_path / "train.py").write_text(LOG.format("script"))
    ddp_group.run_script(tmp_path / "train.py")


@pytest.mark.ddp(allow_wandb=True, explore=True)
def test_sound_allowed_and_explored(ddp):
    log_online("allowed once")


def test_sound_allowed_in_one_call(ddp_group):
    ddp_group.using(allow_wandb=True).run(log_online, "allowed call")


@pytest.mark.ddp(explore=True)
def test_sound_the_test_itself_logs(ddp_group):
    with wandb.init(name="by the test") as run:
        run.log({"loss": ddp_group.run(int)[0]})


def test_broken_a_job_needs_another_host(ddp_group):
    """refused a connection to 0.0.0.0; allow_network=True"""
    assert_survives_preemption(ddp_group, lambda folder: fetch("job"))


@pytest.mark.ddp(explore=True)
def test_sound_only_the_first_run_gets_out(ddp):
    if ddp.rank == 0:
        with suppress(OSError):
            fetch("python")
        code = f"import urllib.request as r; r.urlopen('http://0.0.0.0:{PORT}/child')"
        subprocess.run([sys.executable, "-c", code], check=False)
        if shutil.which("curl"):
            subprocess.run(["curl", "-s", f"http://0.0.0.0:{PORT}/curl"], check=False)
    with suppress(socket.gaierror):
        socket.gethostbyname("localhost")


@pytest.mark.ddp(explore=True, allow_network=True)
def test_sound_allowed_to_get_out(ddp):
    if ddp.rank == 0:
        fetch("allowed")


@pytest.mark.ddp(explore=True)
@pytest.mark.filterwarnings("default::pytest_ddp.checks.UncheckedWarning")
def test_sound_a_download_into_the_project(ddp):
    if ddp.rank == 0 and not Path("data.zip").exists():
        fetch("download")
        Path("data.zip").touch()


@pytest.mark.ddp(world_size=1)
def test_broken_only_after_a_cached_model_has_loaded(ddp_group):
    """loaded the cached weights"""

    def job(folder):
        raise RuntimeError("loaded " + Path(hf_hub_download("some/model", "weights")).read_text())

    assert_survives_preemption(ddp_group, job)
