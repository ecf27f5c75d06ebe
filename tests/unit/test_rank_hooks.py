"""Two things that a rank does around a job: it notes the variables read, and does half a write."""

import os
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from pytest_ddp._compat import file_operations
from pytest_ddp._rank.warm import _recording_reads


@pytest.mark.parametrize(
    "copy",
    [dict, lambda e: e.copy(), lambda e: {**e}, lambda e: list(e.items()), lambda e: e | {}, list],
)
def test_a_copy_of_the_environment_reads_no_variable_and_hides_no_later_read(copy):
    last = list(os.environ)[-1]
    with _recording_reads() as names:
        copy(os.environ)
        assert names == set()
        os.getenv("RANK")
        os.getenv(last)
    assert names == {"RANK", last}


@pytest.mark.parametrize("copy", [dict, lambda e: e.copy()])
def test_the_first_variable_counts_if_it_is_read_after_a_copy(copy):
    first = next(iter(os.environ))
    with _recording_reads() as names:
        copy(os.environ)
        os.getenv(first)
    assert names == {first}


@pytest.fixture
def on_disk(tmp_path, monkeypatch):
    """The file that a sandbox has in place of the user's, which is `tmp_path / "users"`."""

    @contextmanager
    def at(kind, path):
        yield tmp_path / "sandboxed"

    # An earlier test may have installed the audit hook, which asks it about every call.
    view = SimpleNamespace(at=at, path_of=str, check_direct_call=lambda event, arguments: None)
    monkeypatch.setattr(file_operations, "_redirectors", [view])
    (tmp_path / "users").write_text("mine")
    yield tmp_path / "sandboxed"
    assert (tmp_path / "users").read_text() == "mine"


@pytest.mark.parametrize(
    ("flag", "before", "after"),
    [(os.O_TRUNC, "old", ""), (os.O_EXCL, "old", "old"), (os.O_EXCL, "", "")],
)
def test_half_an_open_empties_the_sandboxed_file_unless_it_would_fail(
    on_disk, monkeypatch, flag, before, after
):
    if before:
        on_disk.write_text(before)
    with monkeypatch.context() as patch:
        patch.setattr(file_operations, "listeners", [lambda operation: operation.do_half()])
        file_operations.tell_of_open(on_disk.with_name("users"), os.O_WRONLY | os.O_CREAT | flag)
    assert on_disk.read_text() == after


def test_half_a_write_cuts_the_sandboxed_file(on_disk):
    users = on_disk.with_name("users")
    undo = file_operations._cut_in_half(users, lambda: on_disk.write_text("abcdef"))
    assert on_disk.read_text() == "abc"
    undo()
    assert on_disk.read_text() == "abcdef"
