"""These tests run the real wandb client against `wandb_server`, without ranks."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import wandb


@pytest.fixture(autouse=True)
def everything_is_answered(wandb_server):
    """Fail any test in this file that makes a request which the server cannot answer."""
    yield
    assert wandb_server.unanswered == []


def test_a_runs_fields_are_read_back(wandb_server):
    settings = {"project": "p", "name": "n", "group": "g", "tags": ["a"], "job_type": "train"}
    with wandb.init(config={"lr": 0.1, "nested": {"a": 1}}, **settings) as run:
        run.config.update({"late": True})
        run.define_metric("loss", step_metric="epoch", summary="min")
        for epoch, loss in enumerate([3.5, 1.5, 2.5]):
            run.log({"loss": loss, "epoch": epoch})
        run.log({"odd": math.nan})
        run.summary["best"] = "yes"
        run.alert("title", "text", level="WARN")
    seen = wandb_server.assert_single_run()
    assert (seen.id, seen.rank, seen.exit_code) == (run.id, None, 0)
    assert {key: getattr(seen, key) for key in settings} == settings
    assert seen.config == {"lr": 0.1, "nested": {"a": 1}, "late": True}
    assert [row["loss"] for row in seen.history[:3]] == [3.5, 1.5, 2.5]
    assert math.isnan(seen.history[3]["odd"])
    assert (seen.summary["loss"], seen.summary["best"]) == ({"min": 1.5}, "yes")
    assert seen.step_metrics == {"loss": "epoch"}
    assert seen.alerts == [{"title": "title", "text": "text", "level": "WARN"}]


def test_runs_come_in_order_with_their_exit_codes(wandb_server):
    for code in (3, 0):
        wandb.init(name=f"exit {code}").finish(exit_code=code)
    assert [(run.name, run.exit_code) for run in wandb_server.runs] == [
        ("exit 3", 3),
        ("exit 0", 0),
    ]
    with pytest.raises(AssertionError, match=r"(?s)found 2.*exit 3.*Remedy"):
        wandb_server.assert_single_run()
    wandb_server.reset()
    with pytest.raises(AssertionError, match="found 0"):
        wandb_server.assert_single_run()


@pytest.mark.parametrize("repeat", range(2))
@pytest.mark.parametrize("ending", ["unfinished", "killed"])
def test_nothing_carries_over_to_the_next_test(wandb_server, ending, repeat):
    """Each case leaves a run and a fault behind, and the next one must see neither."""
    assert (wandb.run, wandb_server.runs) == (None, [])
    wandb.init().log({"x": 1})
    assert wandb_server.wait_for(lambda: wandb_server.runs[0].history[0]["x"]) == 1
    assert wandb_server.assert_single_run().exit_code is None
    wandb_server.fail("file_stream", times=None)
    if ending == "killed":
        wandb_server.kill_client_service()


def test_waiting_has_a_deadline(wandb_server):
    with pytest.raises(AssertionError, match=r"after 0\.1 s the condition still raised IndexError"):
        wandb_server.wait_for(lambda: wandb_server.runs[0], timeout=0.1)


def test_a_resumed_run_keeps_its_history_and_config(wandb_server):
    with pytest.raises(wandb.errors.UsageError):
        wandb.init(id="absent", resume="must")
    with wandb.init(id="r", config={"old": 1}) as run:
        run.log({"x": 1, "first": True})
    with wandb.init(id="r", resume="must", config={"new": 2}) as run:
        assert run.resumed
        run.log({"x": 2})
    seen = wandb_server.assert_single_run()
    assert [(row["_step"], row["x"]) for row in seen.history] == [(0, 1), (1, 2)]
    assert (seen.config, seen.summary["first"]) == ({"old": 1, "new": 2}, True)


def test_watch_media_tables_and_save(wandb_server, tmp_path):
    (tmp_path / "notes é.txt").write_text("hello")
    model = torch.nn.Linear(2, 1)
    with wandb.init() as run:
        run.watch(model, log="all", log_freq=1)
        model(torch.ones(2)).sum().backward()
        image = wandb.Image(np.zeros((2, 2, 3), dtype=np.uint8))
        run.log({"image": image, "table": wandb.Table(["a"], [[1]])})
        run.save(tmp_path / "notes é.txt", base_path=tmp_path)
    seen = wandb_server.assert_single_run()
    (row,) = seen.history
    assert {"gradients/weight", "parameters/bias"} <= row.keys()
    assert seen.files[row["image"]["path"]].startswith(b"\x89PNG")
    assert json.loads(seen.files[row["table"]["path"]])["data"] == [[1]]
    assert seen.files["notes é.txt"] == b"hello"
    assert [artifact.type for artifact in seen.artifacts] == ["run_table"]


def test_artifacts_are_versioned_and_downloaded(wandb_server, tmp_path, monkeypatch):
    with wandb.init(project="p") as run:
        for content in ("one", "two", "two"):
            artifact = wandb.Artifact("model", "weights", metadata={"content": content})
            with artifact.new_file("sub/w.txt") as file:
                file.write(content)
            run.log_artifact(artifact, aliases=[content]).wait()
        assert artifact.version == "v1"
    with wandb.init(project="p") as run:
        folder = run.use_artifact("model:one").download(tmp_path, skip_cache=True)
    assert (tmp_path / "sub" / "w.txt").read_text() == "one", folder
    producer, consumer = wandb_server.runs
    versions = [(a.version, set(a.aliases), a.files["sub/w.txt"]) for a in producer.artifacts]
    assert versions == [("v0", {"one"}, b"one"), ("v1", {"two", "latest"}, b"two")]
    assert [a.metadata for a in consumer.used_artifacts] == [{"content": "one"}]
    assert wandb.Api().artifact("p/model:latest").version == "v1"


def test_reading_back_through_the_api(wandb_server, tmp_path):
    (tmp_path / "a.txt").write_text("saved")
    for lr in (1, 2):
        with wandb.init(project="p", config={"lr": lr}, tags=[f"t{lr}"]) as run:
            for step in range(3):
                run.log({"x": step * lr})
            run.save(tmp_path / "a.txt", base_path=tmp_path)
    api = wandb.Api()
    assert [r.config["lr"] for r in api.runs("p", per_page=1, order="-config.lr")] == [2, 1]
    wanted = {"$or": [{"config.lr": {"$gt": 5}}, {"tags": "t2"}]}
    assert [found.id for found in api.runs("p", filters=wanted)] == [run.id]
    read = api.run(f"{run.entity}/p/{run.id}")
    assert (read.state, read.summary["x"]) == ("finished", 4)
    for rows in (read.history(pandas=False), read.history(keys=["x"], pandas=False)):
        assert [row["x"] for row in rows] == [0, 2, 4]
    assert [row["x"] for row in read.scan_history()] == [0, 2, 4]
    with read.file("a.txt").download(tmp_path / "out") as file:
        assert file.read() == "saved"


def test_wandb_sync_uploads_an_offline_run(wandb_server, tmp_path):
    with wandb.init(mode="offline", dir=tmp_path) as run:
        run.log({"x": 1})
    assert wandb_server.runs == []
    (folder,) = tmp_path.glob("wandb/offline-run-*")
    subprocess.run([sys.executable, "-m", "wandb", "sync", folder], check=True, timeout=200)
    assert wandb_server.assert_single_run().history[0]["x"] == 1


def log_everything(tmp_path):
    """Make a run that uses every route: it logs rows, saves a file and sends an alert."""
    (tmp_path / "a.txt").write_text("saved")
    with wandb.init() as run:
        for step in range(5):
            run.log({"x": step})
        run.save(tmp_path / "a.txt", base_path=tmp_path)
        run.alert("once", "only")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["fail", "delay", "disconnect", "lose the reply"])
def test_retries_lose_and_duplicate_nothing(wandb_server, tmp_path, monkeypatch, fault):
    inject = {
        "fail": lambda route, **more: wandb_server.fail(route, 429, times=2, **more),
        "delay": lambda route, **more: wandb_server.delay(route, 0.2, **more),
        "disconnect": wandb_server.disconnect,
        "lose the reply": lambda route, **more: wandb_server.disconnect(route, after=True, **more),
    }[fault]
    for operation in ("UpsertBucket", "NotifyScriptableRunAlert"):
        inject("graphql", operation=operation)
    inject("file_stream")
    inject("upload")
    log_everything(tmp_path)
    seen = wandb_server.assert_single_run()
    assert [row["x"] for row in seen.history] == list(range(5))
    assert (seen.files["a.txt"], len(seen.alerts), seen.exit_code) == (b"saved", 1, 0)
    assert wandb_server.lost_requests == []


def test_data_that_the_client_gives_up_on_is_listed_as_lost(wandb_server, tmp_path):
    wandb_server.fail("file_stream", 409)
    wandb_server.fail("upload", 401, times=None)
    log_everything(tmp_path)
    seen = wandb_server.assert_single_run()
    assert (seen.history, seen.exit_code, "a.txt" in seen.files) == ([], None, False)
    assert "upload: a.txt" in wandb_server.lost_requests
    assert any(lost.startswith("file_stream: ") for lost in wandb_server.lost_requests)


def test_a_refused_init_raises(wandb_server):
    wandb_server.fail("graphql", 401, operation="UpsertBucket")
    with pytest.raises(wandb.errors.Error):
        wandb.init()
    assert wandb_server.runs == []


def test_bad_arguments_give_clear_errors(wandb_server):
    with pytest.raises(ValueError, match="did you mean 'file_stream'"):
        wandb_server.fail("filestream")
    with pytest.raises(ValueError, match="from 400 to 599, got 200"):
        wandb_server.fail("upload", 200)
    with pytest.raises(ValueError, match="times must be at least 1"):
        wandb_server.disconnect("upload", times=0)
    with pytest.raises(RuntimeError, match="no wandb service of its own"):
        wandb_server.kill_client_service()
