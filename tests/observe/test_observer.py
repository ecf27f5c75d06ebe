"""The observer on its own: its journal, what it asks the kernel, and a script that carries it."""

import ctypes
import multiprocessing
import os
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from inspect import currentframe

import pytest
from harness import wait_for

from pytest_ddp._common.stacks import Frame
from pytest_ddp._probe import callers, scheduler
from pytest_ddp._protocol.channel import Stream
from pytest_ddp.trace import events
from pytest_ddp.trace.calls import BuildOrder, Call, GroupId, Model, TensorSpec
from pytest_ddp.trace.journal import JournalReader, JournalWriter

SITE = Frame('a "path"\n\udc80.py', 3, "f")
SIDE = ((TensorSpec("float32", (2, 3)),),)
CALL = Call("send", GroupId("default", 1, (0, 1)), SIDE, (), "", 1, (SITE,), SITE, handling="é\n")


@pytest.fixture
def journal():
    with closing(Stream()) as stream:
        reader = JournalReader()
        yield JournalWriter(stream.fd), lambda: list(reader.read(b"".join(stream.chunks())))


def test_events_survive_the_journal(journal):
    writer, read = journal
    model = Model("FSDP", BuildOrder(1, 2, 3), "head", "head", "Net")
    thread = events.ThreadSample(5, "worker", "locked", (1, 2), False, 0.5, 4)
    others = [
        events.CallFailed(2, 1, "Timed out\n", False),
        events.WaitBegan(3, 5, (1, 2), True),
        events.ThreadsSampled(4, (thread,), True),
    ]
    writer.call_began(1, 5, 1, writer.define(CALL), -7, model)
    for event in others:
        writer.write(event)
    began, *rest = read()
    assert began._replace(call=vars(began.call))[1:] == (5, 1, vars(CALL), -7, model)
    assert [event._replace(time=event.time - began.time + 1) for event in rest] == others
    assert type(rest[2].threads[0]) is events.ThreadSample


def test_a_call_is_written_at_once_and_a_wait_with_the_next_write(journal):
    writer, read = journal
    writer.wait_began(1, 0, 1)
    assert read() == []
    writer.call_began(2, 0, 2, writer.define(CALL), 0, None)
    assert [type(event) for event in read()] == [events.WaitBegan, events.CallBegan]


def test_definitions_are_used_again_without_confusion(journal):
    writer, read = journal
    numbers = writer.new_cache()
    for number in range(10_000):
        key = number if number % 2 else "the same"
        if key not in numbers:
            numbers[key] = writer.define(Call(str(key), CALL.group))
        writer.call_began(1, 0, number, numbers[key], 0, None)
    assert all(e.call.kind == (str(e.serial) if e.serial % 2 else "the same") for e in read())


@contextmanager
def asleep_in(action):
    """Give the kernel's id of a thread that sleeps in `action`, which takes an event to end on."""
    done = multiprocessing.Event() if action is multiprocessing.Event else threading.Event()
    thread = threading.Thread(target=done.wait if action is multiprocessing.Event else action(done))
    thread.start()

    def has_settled():
        before = scheduler.read_schedule(thread.native_id)
        time.sleep(0.05)
        return before.sleeping and before == scheduler.read_schedule(thread.native_id)

    try:
        wait_for(has_settled)
        yield thread.native_id
    finally:
        done.set()
        thread.join()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_kernel_tells_what_a_thread_sleeps_on():
    with asleep_in(lambda done: done.wait) as thread:
        assert scheduler.read_lock_wait(thread) == scheduler.LockWait(None)
    with asleep_in(lambda done: lambda: done.wait(1000)) as thread:
        assert 800 < scheduler.read_lock_wait(thread).seconds_left < 1000
    with asleep_in(multiprocessing.Event) as thread:
        assert scheduler.read_lock_wait(thread) is None
    assert not scheduler.read_schedule(threading.get_native_id()).sleeping


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_pythons_threads_are_not_native_even_in_a_fork(monkeypatch):
    monkeypatch.setattr(threading.main_thread(), "_native_id", 1)  # A fork has its parent's.
    with asleep_in(lambda done: done.wait) as thread:
        assert not {thread, os.getpid()} & scheduler.native_threads().keys()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_thread_that_waits_for_a_mutex_is_not_idle():
    with asleep_in(lambda done: done.wait) as thread:
        assert scheduler.are_idle([thread])
    libc, mutex = ctypes.CDLL(None), (ctypes.c_long * 8)()
    libc.pthread_mutex_lock(mutex)
    with asleep_in(lambda _: lambda: libc.pthread_mutex_lock(mutex)) as thread:
        try:
            assert not scheduler.are_idle([thread])
        finally:
            libc.pthread_mutex_unlock(mutex)


def escapes():
    return callers.escapes(sys.exc_info()[1], callers.frames_from(currentframe()))


def in_finally(found):
    try:
        raise ValueError
    finally:
        for _ in range(2):
            found.append(escapes())


def in_except(found):
    try:
        raise ValueError
    except ValueError:
        found.append(escapes())


def before_raising_again(found):
    try:
        raise ValueError
    except ValueError as error:
        found.append(escapes())
        raise ValueError from error


def before_perhaps_raising_again(found):
    try:
        raise ValueError
    except ValueError:
        found.append(escapes())
        if not found:
            raise


def in_finally_within_try(found):
    try:
        in_finally(found)
    except ValueError:
        found.append(False)


@pytest.mark.parametrize(
    ("place", "expected"),
    [
        (in_finally, True),
        (before_raising_again, True),
        (in_except, False),
        (before_perhaps_raising_again, False),
        pytest.param(
            in_finally_within_try,
            False,
            marks=pytest.mark.skipif(sys.version_info < (3, 11), reason="no table of handlers"),
        ),
    ],
)
def test_an_exception_escapes_only_if_no_handler_can_end_it(place, expected):
    found = []
    unseen = ExitStack()
    unseen.push(lambda kind, *_: kind is ValueError)
    with unseen:
        place(found)
    assert set(found) == {expected}


@pytest.mark.slow
def test_a_script_can_carry_the_observer_without_pytest(project):
    script = project.write(
        "train.py",
        """
        import os, sys, threading
        import torch, torch.distributed as dist
        from pytest_ddp._probe.probe import Probe

        observer = Probe(os.open("journal", os.O_WRONLY | os.O_CREAT), 0, 1).observer
        observer.start()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        work = dist.all_reduce(torch.ones(2), async_op=True)
        (thread := threading.Thread(target=work.wait)).start()
        thread.join()
        observer.end_request()
        assert not {"pytest", "_pytest", "pluggy"} & sys.modules.keys()
        """,
    )
    run = project.command(sys.executable, script, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert run.returncode == 0, run.stdout
    written = JournalReader().read((project.path / "journal").read_bytes())
    began, returned, wait, ended, _ = (e for e in written if type(e) is not events.ThreadsSampled)
    assert (began.call.kind, began.call.place) == ("all_reduce", "train.py:9")
    assert wait.serials == (began.serial,) == (returned.serial,)
    assert wait.thread == ended.thread != events.MAIN_THREAD
    assert began.time <= returned.time <= wait.time <= ended.time


def test_a_record_of_megabytes_is_read_whole():
    stream, line = Stream(), b"x" * 3_000_000 + b"\n"
    os.write(stream.fd, b"first\n" + line[:-5])
    assert list(stream.unbroken_lines()) == [b"first\n"]
    os.write(stream.fd, line[-5:])
    assert list(stream.unbroken_lines()) == [line]
    stream.close()
