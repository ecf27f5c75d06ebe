"""`wandb.watch` with DataParallel raises "Value is already bound to a Run" in `backward()`.

Each GPU has its own backward thread, and each thread logs the model's graph. Two of them find it
unbound before either has bound it. Today's `watch` has other faults, whose cases follow below.
"""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from pickle import PicklingError
from typing import Any
from unittest.mock import patch

import pytest
import torch
import wandb
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from torch import nn

from pytest_ddp import RegressionCase, WandbRun, WandbServer, virtual_devices
from pytest_ddp.regressions.old_releases import wandb_0_8

pytestmark = pytest.mark.ddp_case(
    report="https://github.com/wandb/wandb/issues/847",
    package="wandb",
    affected="0.8.25",
    fixed="0.8.26",
    releases=[wandb_0_8("0.8.25"), wandb_0_8("0.8.26")],
)
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)

ORDERS = ("watch, then wrap", "watch the wrapper", "watch .module")


@dataclass(frozen=True)
class Training:
    """One training step of a watched model under DataParallel. `order` is one of `ORDERS`."""

    order: str
    devices: int
    batch: int

    @property
    def replicas(self) -> int:
        """The number of replicas that run, which a small batch makes fewer than the devices."""
        return len(torch.empty(self.batch).chunk(self.devices))

    def step(self, *, warm_up: bool = False, **options: Any) -> None:
        """Watch the model with `options`, and run a forward and a backward through the wrapper.

        `warm_up` first runs one forward without the wrapper.
        """
        real = torch.cuda.device_count() >= self.devices
        batch = torch.ones(self.batch, 2, device="cuda:0" if real else "cpu")
        model = small_model().to(batch.device)
        with nullcontext() if real else virtual_devices(self.devices):
            if self.order == "watch, then wrap":
                wandb.watch(model, **options)
            wrapper = nn.DataParallel(model, list(range(self.devices)))
            if self.order != "watch, then wrap":
                watched = wrapper if self.order == "watch the wrapper" else wrapper.module
                wandb.watch(watched, **options)
            if warm_up:
                model(batch)
            wrapper(batch).sum().backward()

    def logged(self, server: WandbServer, **options: Any) -> WandbRun:
        """Run the step in a new W&B run, and return what the server received."""
        server.reset()
        with wandb.init() as run:
            self.step(idx=0, log_freq=1, **options)
            run.log({"epoch": 1})
        return server.assert_single_run()


def small_model() -> nn.Module:
    return nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))


def trainings(*orders: str, least: int = 2) -> st.SearchStrategy[Training]:
    """Draw trainings in these orders, with at least `least` devices and samples."""
    return st.builds(
        Training, st.sampled_from(orders), st.integers(least, 4), st.integers(least, 9)
    )


@pytest.fixture
def watch_options(
    ddp_case: RegressionCase, request: pytest.FixtureRequest, tmp_path: Path
) -> Iterator[dict[str, bool]]:
    """Start a run, and yield the arguments with which this release's `watch` logs the graph."""
    if ddp_case.version_is(">=0.10"):
        request.getfixturevalue("wandb_server")
        with wandb.init():
            yield {"log_graph": True}
        return
    # wandb 0.8 needs an old graphql-core, on which wandb_server cannot run. So it logs offline.
    with patch.dict("os.environ", WANDB_MODE="dryrun", WANDB_DIR=str(tmp_path)):
        wandb.init()
        yield {}
        wandb.join()  # type: ignore[attr-defined]


@contextmanager
def threads_meet_to_bind(parties: int) -> Iterator[None]:
    """Make the race certain, by holding each thread at `Graph.bind_to_run` until all are there.

    By then every thread has found the graph unbound. They go on to bind it one at a time.
    """
    from wandb.data_types import Graph

    meeting, turn, bind = threading.Barrier(parties), threading.Lock(), Graph.bind_to_run

    def bind_in_turn(*args: Any, **kwargs: Any) -> Any:
        with suppress(threading.BrokenBarrierError):  # A release may bind from one thread only.
            meeting.wait(timeout=10)
        with turn:
            return bind(*args, **kwargs)

    with patch.object(Graph, "bind_to_run", bind_in_turn):
        yield


@settings(seeded, max_examples=30)
@given(trainings(*ORDERS, least=1))
@example(Training("watch, then wrap", devices=2, batch=8))
@example(Training("watch the wrapper", devices=2, batch=8))
@example(Training("watch .module", devices=2, batch=8))
@example(Training("watch .module", devices=2, batch=1))
def test_two_replicas_bind_the_graph_twice(
    ddp_case: RegressionCase, watch_options: dict[str, bool], training: Training
) -> None:
    bug = ddp_case.reproduces(RuntimeError, match="Value is already bound to a Run")
    with bug if training.replicas > 1 else nullcontext(), threads_meet_to_bind(training.replicas):
        training.step(**watch_options)


def still_open(name: str) -> pytest.MarkDecorator:
    """Mark a test as a case of its own, for a fault of `watch` that no release has fixed."""
    return pytest.mark.ddp_case(name=name, affected="0.32", fixed=None, releases=[])


def has_parameters(run: WandbRun) -> bool:
    return any(key.startswith("parameters/") for row in run.history for key in row)


@still_open("watch_logs_no_graph")
class TestGraph:
    """No graph is logged: the hooks know modules by their ids, and a replica's modules are new."""

    @settings(seeded, max_examples=3)
    @given(training=trainings(*ORDERS))
    def test_replicas_log_none(
        self, ddp_case: RegressionCase, wandb_server: WandbServer, training: Training
    ) -> None:
        run = training.logged(wandb_server, log_graph=True)
        with ddp_case.reproduces(AssertionError, match="no graph"):
            assert "graph_0" in run.summary, "no graph was logged"

    @pytest.mark.parametrize("order", ORDERS)
    def test_remedy_is_one_pass_without_the_wrapper(
        self, wandb_server: WandbServer, order: str
    ) -> None:
        run = Training(order, devices=2, batch=8).logged(wandb_server, log_graph=True, warm_up=True)
        assert "graph_0" in run.summary


@still_open("watch_logs_no_parameters")
class TestParameters:
    """No parameters are logged: the hook asks the module that ran, and a replica lists none."""

    @settings(seeded, max_examples=3)
    @given(training=trainings("watch, then wrap", "watch .module"))
    def test_replicas_log_none(
        self, ddp_case: RegressionCase, wandb_server: WandbServer, training: Training
    ) -> None:
        run = training.logged(wandb_server, log="all")
        with ddp_case.reproduces(AssertionError, match="no parameters"):
            assert has_parameters(run), "no parameters were logged"

    def test_remedy_is_to_watch_the_wrapper(self, wandb_server: WandbServer) -> None:
        training = Training("watch the wrapper", devices=2, batch=8)
        assert has_parameters(training.logged(wandb_server, log="all"))


@still_open("watch_again_after_unwatch")
def test_unwatch_leaves_its_mark(ddp_case: RegressionCase, wandb_server: WandbServer) -> None:
    with wandb.init() as run:
        run.watch(model := small_model(), log_graph=True)
        run.unwatch(model)
        with ddp_case.reproduces(ValueError, match="only call `wandb.watch` once per model"):
            run.watch(model, log_graph=True)
        run.unwatch()
        run.watch(model, log="all", log_freq=1, log_graph=False)  # The remedy.
        model(torch.ones(2))
        run.log({"epoch": 1})
    assert has_parameters(wandb_server.assert_single_run())


@still_open("watch_breaks_torch_save")
@pytest.mark.usefixtures("wandb_server")
def test_hooks_cannot_be_pickled(ddp_case: RegressionCase) -> None:
    with wandb.init() as run:
        run.watch(model := small_model(), log="all")
        with ddp_case.reproduces((AttributeError, PicklingError), match="Can't .* local object"):
            torch.save(model, io.BytesIO())
        run.unwatch(model)  # The remedy, unless the state dict will do.
        torch.save(model, io.BytesIO())
