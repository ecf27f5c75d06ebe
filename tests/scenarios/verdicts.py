"""Mixtures of outcomes. A test's name ends with the verdict that it must get."""

import os
import signal
import time
import unittest

import pytest
import torch.distributed as dist

pytestmark = pytest.mark.ddp


def fail_on(rank, error=ValueError):
    if dist.get_rank() == rank:
        raise error("planted")


@pytest.mark.skip(reason="marked")
def test_marker_skipped():
    pass


@pytest.fixture
def skips_on_one_rank(ddp):
    if ddp.rank == 1:
        pytest.skip("in a fixture")


def test_fixture_skipped(skips_on_one_rank):
    dist.barrier()


def test_call_xfailed(ddp):
    if ddp.rank == 1:
        pytest.xfail("known")
    dist.barrier()


def test_failure_beats_xfail_call_failed(ddp):
    if ddp.rank == 0:
        pytest.xfail("known")
    time.sleep(0.7)
    fail_on(1)


@pytest.mark.xfail(strict=True)
def test_strict_with_one_failure_xfailed():
    fail_on(1)


@pytest.mark.xfail(strict=True)
def test_strict_with_no_failure_failed():
    pass


@pytest.mark.xfail
def test_lenient_xpassed():
    pass


@pytest.mark.xfail
def test_crash_xfailed():
    os._exit(3)


@pytest.mark.xfail(raises=ValueError)
def test_expected_error_with_a_waiting_peer_xfailed():
    fail_on(1)
    dist.barrier()


@pytest.mark.xfail(raises=ValueError)
def test_another_error_later_failed():
    fail_on(1)
    time.sleep(0.7)
    fail_on(0, TypeError)


@pytest.mark.xfail(raises=ValueError)
def test_crash_is_not_the_expected_error_failed(ddp):
    if ddp.rank == 1:
        os._exit(0)


def test_marker_added_on_one_rank_xfailed(ddp, request):
    if ddp.rank == 1:
        request.applymarker(pytest.mark.xfail)
    fail_on(1)


def test_interrupt_in_a_rank_failed():
    fail_on(1, KeyboardInterrupt)


def test_peer_that_ignores_the_release_failed():
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    fail_on(1)
    time.sleep(600)


def test_child_that_returns_does_not_answer_failed():
    if os.fork() == 0:
        return
    os.wait()
    fail_on(1)


def test_debugger_failed():
    breakpoint()


def test_destroying_the_group_under_a_peer_failed(ddp):
    if ddp.rank == 1:
        dist.destroy_process_group()
    else:
        dist.barrier()


class TestUnittest(unittest.TestCase):
    def test_one_rank_failed(self):
        assert dist.get_rank() == 0
        dist.barrier()

    def test_one_rank_skipped(self):
        if dist.get_rank():
            self.skipTest("not here")

    @unittest.expectedFailure
    def test_one_rank_xfailed(self):
        fail_on(1)

    @unittest.expectedFailure
    def test_unexpected_success_failed(self):
        pass
