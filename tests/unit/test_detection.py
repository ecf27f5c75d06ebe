"""Which launcher started this pytest, by the recordings of real launches."""

import json
import socket
import time

import pytest
from harness import REPOSITORY

from pytest_ddp._config.launch import detect, first_host
from pytest_ddp._config.values import SettingError
from pytest_ddp._multinode.tunnel import Tunnel, TunnelLost
from pytest_ddp._protocol.channel import Channel

LAUNCHES = json.loads((REPOSITORY / "tests/data/launcher-environments.json").read_text())[
    "launches"
]


@pytest.mark.parametrize("name", LAUNCHES)
def test_recordings(name):
    common, ranks = LAUNCHES[name]["common"], LAUNCHES[name]["ranks"]
    if "TORCHELASTIC_RUN_ID" in common:
        common = {**common, "TORCHELASTIC_ERROR_FILE": ""}  # The recordings leave paths out.
    found = [detect(common | own, "auto") for own in ranks]
    if any(
        word in LAUNCHES[name]["command"] for word in ("torchrun", "srun ", "mpirun", "mpiexec")
    ):
        assert [(one.rank, one.size) for one in found] == [
            (n, len(ranks)) for n in range(len(ranks))
        ]
        assert len({(one.job, one.host, one.port) for one in found}) == 1
    else:
        assert found == [None] * len(ranks)
    assert detect(common | ranks[0], "none") is None


@pytest.mark.parametrize(
    "environ",
    [
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"},
        {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1"},
        {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_ID": "4294967290"},
        {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_ID": "-6"},
        {"RANK": "1", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "none"},
        {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1", "SLURM_STEP_NUM_TASKS": "2"},
    ],
)
def test_a_lone_pytest(environ):
    assert detect(environ, "auto", at_terminal=True) is None


def test_srun_from_an_interactive_shell():
    environ = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1"}
    assert detect(environ, "auto").size == 4


def test_a_step_id_that_is_no_number():
    with pytest.raises(SettingError, match="SLURM_STEP_ID must be a whole number, got '-x'"):
        detect({"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_ID": "-x"}, "auto")


def test_torchrun_agents_that_count_their_restarts_differently_name_one_job():
    common = {"TORCHELASTIC_RUN_ID": "run", "TORCHELASTIC_ERROR_FILE": "", "WORLD_SIZE": "2"}
    jobs = {
        detect(common | {"RANK": number, "TORCHELASTIC_RESTART_COUNT": number}, "auto").job
        for number in ("0", "1")
    }
    assert jobs == {"run"}


def test_plain_variables_on_request():
    environ = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "first", "MASTER_PORT": "1234"}
    found = detect(environ, "env")
    assert (found.rank, found.size, found.host, found.port) == (1, 2, "first", 1234)
    with pytest.raises(SettingError, match="needs MASTER_ADDR"):
        detect({"RANK": "0", "WORLD_SIZE": "2"}, "env")
    with pytest.raises(SettingError, match="rank 2 of 2"):
        detect(environ | {"RANK": "2"}, "env")


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gnode[10,20]", "gnode10"),
        ("d05-[041-042]", "d05-041"),
        ("c427-032,c429-002", "c427-032"),
        ("rack[1-2]n[01-04]", "rack1n01"),
        ("a[1],b[3-4]", "a1"),
    ],
)
def test_first_host(nodes, first):
    assert first_host(nodes) == first


def test_a_silent_peer_is_lost():
    ours, theirs = socket.socketpair()
    tunnel, deadline = Tunnel(Channel(ours), silence=0.2), time.monotonic() + 60
    with theirs, pytest.raises(TunnelLost, match=r"silent for 0\.2 s"):  # noqa: PT012
        while time.monotonic() < deadline:
            list(tunnel.receive(tunnel.wait([], 0.05)))
    tunnel.close()
