"""The lease folder, which users of a host share without trusting each other."""

import multiprocessing
import os
import stat

import pytest

from pytest_ddp._gpu.leases import GpuLocks, LeaseError

GPUS = ["GPU-0", "GPU-1"]
OTHER_USER = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def folder_with_mode(path, mode):
    path.mkdir()
    path.chmod(mode)
    return path


def as_other_user(folder, action):
    def act():
        os.chdir(folder)
        os.setuid(OTHER_USER)
        action()

    (process := multiprocessing.get_context("fork").Process(target=act)).start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


@needs_root
def test_another_user_shares_the_folder_and_can_touch_nothing_of_ours(tmp_path):
    def meddle():
        assert len(os.listdir()) == 3
        for name in os.listdir():
            for change in (os.unlink, lambda n: os.rename(n, "moved"), lambda n: open(n, "a")):  # noqa: SIM115
                with pytest.raises(PermissionError):
                    change(name)
        assert GpuLocks(".").take(GPUS, 2, 0) is None
        assert " of root, in " in GpuLocks(".").holders(GPUS)
        assert GpuLocks(".").take(GPUS, 1, 0).gpus == ["GPU-1"]  # It exits without closing it.

    locks = GpuLocks(folder := tmp_path / "new" / "leases")
    lease = locks.take(GPUS, 1, 0)
    as_other_user(folder, meddle)
    lease.close()
    theirs = set(folder.iterdir())
    lease = locks.take(GPUS, 2, 0)
    assert locks.holders(GPUS).endswith(f"of root, in {os.getcwd()}, holds 2")
    lease.close()
    assert set(folder.iterdir()) == theirs
    assert {path.stat().st_uid for path in theirs} == {OTHER_USER}


def test_only_the_default_folder_is_made_safe_and_any_other_is_refused(tmp_path):
    GpuLocks(default := folder_with_mode(tmp_path / "pytest-ddp-gpus", 0o777)).take(
        GPUS, 2, 0
    ).close()
    with pytest.raises(LeaseError, match=r"mode is 0777.*chmod \+t"):
        GpuLocks(chosen := folder_with_mode(tmp_path / "chosen", 0o777)).take(GPUS, 2, 0)
    assert (mode_of(default), mode_of(chosen)) == (0o1777, 0o777)


@needs_root
def test_an_open_default_folder_of_another_user_is_refused(tmp_path):
    def lease():
        with pytest.raises(LeaseError, match=r"its owner, user 0, runs chmod \+t"):
            GpuLocks("pytest-ddp-gpus").take(GPUS, 2, 0)

    folder_with_mode(folder_with_mode(tmp_path / "tmp", 0o1777) / "pytest-ddp-gpus", 0o777)
    as_other_user(tmp_path / "tmp", lease)


def test_a_folder_of_the_users_keeps_its_mode_and_its_files(tmp_path):
    folder = folder_with_mode(tmp_path / "mine", 0o750)
    (tmp_path / "link").symlink_to(folder)
    files = {name: name for name in ("train.ticket", "train.lock", "pen.holder", "GPU-0.lock")}
    for name in files:
        (folder / name).write_text(name)
    GpuLocks(tmp_path / "link").take(GPUS, 2, 0).close()
    assert {path.name: path.read_text() for path in folder.iterdir()} == files
    assert mode_of(folder) == 0o750


@pytest.mark.parametrize("plant", [os.symlink, os.link, lambda _, path: os.mkfifo(path)])
def test_a_planted_link_leads_no_write_astray(tmp_path, plant):
    folder, victim = folder_with_mode(tmp_path / "leases", 0o1777), tmp_path / "thesis"
    victim.write_text("GPU-0")
    for name in ("GPU-0.lock", f"{0:020}-{0:08}.ticket", f"{0:020}-{0:08}.lock"):
        plant(victim, folder / name)
    with pytest.raises(LeaseError, match=r"GPU-0\.lock is a link or a special file"):
        GpuLocks(folder).take(GPUS, 2, 0)
    assert victim.read_text() == "GPU-0"


@needs_root
@pytest.mark.parametrize("below", ["", "leases"])
def test_another_users_link_to_a_folder_is_not_followed(tmp_path, below):
    victim = folder_with_mode(tmp_path / "victim", 0o700)
    (link := tmp_path / "pytest-ddp-gpus").symlink_to(victim)
    os.lchown(link, OTHER_USER, OTHER_USER)
    with pytest.raises(LeaseError, match=f"a link that user {OTHER_USER} has made"):
        GpuLocks(link / below).take(GPUS, 2, 0)
    assert not list(victim.iterdir())
