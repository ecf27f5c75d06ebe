"""A check that a test names must compare something; one that an option adds is counted."""

import pytest
import torch.distributed as dist
from harness import described_tests, expect_as_described

from pytest_ddp._compat import notices
from pytest_ddp._compat.torch import groups, operators

TESTS = described_tests("unchecked")


@pytest.fixture(scope="module")
def run(new_project):
    return new_project().add("unchecked").run("--ddp-timeout=120")


@pytest.mark.slow
@pytest.mark.parametrize("name", TESTS)
def test_a_named_check(run, name):
    expect_as_described(run, name, TESTS[name])
    assert "traceback entries are hidden" not in run.output


def rename_arguments(monkeypatch):
    monkeypatch.setattr(dist.distributed_c10d, "_new_process_group_helper", lambda: None)
    groups.around_group_creation(None)


def remove_a_name(monkeypatch):
    monkeypatch.delattr(dist.distributed_c10d, "_world")
    groups.live_groups()


def change_a_signature(monkeypatch):
    monkeypatch.setattr(dist.distributed_c10d, "_resolve_process_group", dist.is_available)
    groups.backend_name("0", "cpu")


def break_our_own_name(monkeypatch):
    monkeypatch.setattr(groups, "c10d", None)
    groups.live_groups()


def miscall_our_own_function(monkeypatch):
    monkeypatch.setattr(groups, "_backend", groups.live_groups)
    groups.backend_name("0", "cpu")


@pytest.mark.parametrize(
    ("action", "blamed"),
    [
        (rename_arguments, "a private API differs"),
        (remove_a_name, "a private API differs"),
        (change_a_signature, "a private API differs"),
        (lambda _: operators.read("send", {}, (0, 1)), "a private API differs"),
        (break_our_own_name, "(?s)a bug in pytest-ddp.*Traceback"),
        (miscall_our_own_function, "a bug in pytest-ddp"),
        (lambda _: dist.get_rnak(), "a bug in pytest-ddp"),
        (lambda _: {}["key"], "a bug in pytest-ddp"),
    ],
)
def test_torch_is_blamed_only_on_evidence(monkeypatch, action, blamed):
    with pytest.raises(pytest.fail.Exception, match=blamed), notices.required("a feature"):
        action(monkeypatch)
