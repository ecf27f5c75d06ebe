"""These tests cover resuming, forking and rewinding runs, and reading them with `wandb.Api`."""

import math
from datetime import datetime, timedelta, timezone

import pytest
import wandb


@pytest.fixture(autouse=True)
def everything_is_answered(wandb_server):
    """Fail any test in this file that leaves something unanswered."""
    yield
    assert wandb_server.unanswered == []


def log_values(values, **init):
    with wandb.init(project="p", **init) as run:
        for value in values:
            run.log({"v": value})
    return run.id


def scan(run_id, **options):
    return [row["v"] for row in wandb.Api().run(f"p/{run_id}").scan_history(**options)]


@pytest.mark.parametrize("keys", [None, ["v"]], ids=["whole rows", "by keys"])
def test_a_scan_has_each_row_once_across_its_pages(keys):
    if keys and wandb.__version__.startswith("0.22."):
        pytest.skip("this client asks for pages that overlap by one step")
    run_id = log_values(range(7))
    assert scan(run_id, keys=keys, page_size=3) == list(range(7))
    assert scan(run_id, keys=keys, min_step=2, max_step=5) == [2, 3, 4]


def test_a_resumed_run_is_running_until_it_finishes_again(wandb_server):
    run_id = log_values([1])
    with wandb.init(project="p", id=run_id, resume="must") as run:
        assert wandb_server.assert_single_run().exit_code is None
        assert wandb.Api().run(f"p/{run_id}").state == "running"
        run.log({"v": 2})
    assert (wandb_server.assert_single_run().exit_code, scan(run_id)) == (0, [1, 2])


def test_an_edit_through_the_api_does_not_reopen_a_run(wandb_server):
    read = wandb.Api().run(f"p/{log_values([1], config={'a': 1, 'b': 2}, notes='old')}")
    del read.config["a"], read.summary["v"]
    read.notes, read.tags = "", ["new"]
    read.update()
    seen = wandb_server.assert_single_run()
    assert (seen.exit_code, seen.config, seen.tags) == (0, {"b": 2}, ["new"])
    assert "v" not in seen.summary
    assert not wandb.Api().run(f"p/{seen.id}").notes


def test_forks_and_rewinds_keep_the_rows_up_to_their_step(wandb_server):
    parent = log_values(range(5))
    fork = log_values([8, 9], fork_from=f"{parent}?_step=2")
    assert (scan(parent), scan(fork)) == ([0, 1, 2, 3, 4], [0, 1, 2, 8, 9])
    assert log_values([7], resume_from=f"{parent}?_step=1") == parent
    log_values([10], id=fork, resume="must")
    assert (scan(parent), scan(fork)) == ([0, 1, 7], [0, 1, 2, 8, 9, 10])
    rewound = wandb_server.runs[0]
    assert ([row["_step"] for row in rewound.history], rewound.summary["v"]) == ([0, 1, 2], 7)
    assert wandb_server.lost_requests == []


def test_a_missing_run_can_be_neither_rewound_nor_forked(wandb_server):
    with pytest.raises(wandb.errors.Error, match="not found"):
        wandb.init(resume_from="absent?_step=1")
    with pytest.raises(wandb.errors.Error, match="there is no run"):
        wandb.init(fork_from="absent?_step=1")
    assert wandb_server.runs == []
    wandb_server.reset()


def test_files_by_name_and_by_pattern(tmp_path):
    names = ["a_1.pt", "ab1.pt", "a_1xpt", "notes.txt"]
    with wandb.init(project="p") as run:
        for name in names:
            (tmp_path / name).write_text(name)
            run.save(tmp_path / name, base_path=tmp_path)
    read = wandb.Api().run(f"p/{run.id}")
    for pattern, wanted in {"%.pt": names[:2], "a_1.pt": names[:2], r"a\_%.pt": names[:1]}.items():
        assert sorted(file.name for file in read.files(pattern=pattern, per_page=1)) == wanted
    assert (read.file("notes.txt").mimetype, read.file("absent").md5) == ("text/plain", "0")
    with pytest.raises(ValueError, match="not found"):
        wandb.restore("absent", run_path=run.path, root=tmp_path / "out")
    with wandb.restore("notes.txt", run_path=run.path, root=tmp_path / "out") as file:
        assert file.read() == "notes.txt"


def test_a_project_exists_once_it_has_a_run():
    with pytest.raises(ValueError, match="Could not find project"):
        list(wandb.Api().runs("p"))
    run_id = log_values([1], id="first", resume="allow")
    assert [run.id for run in wandb.Api().runs("p")] == [run_id]


def test_nan_and_text_leave_the_numbers_in_order():
    for name, value in {"two": 2, "nan": math.nan, "one": 1, "text": "x"}.items():
        log_values([value], name=name)
    for sign, step in (("+", 1), ("-", -1)):
        found = wandb.Api().runs("p", order=f"{sign}summary_metrics.v")
        assert [run.name for run in found] == ["nan", "one", "two", "text"][::step]


def test_alerts_wait_and_preemption_shows_in_the_state(wandb_server):
    run = wandb.init(project="p")
    for title, text in (("a", "first"), ("a", "too soon"), ("b", "other")):
        run.alert(title, text, wait_duration=3600)
    run.mark_preempting()
    run.finish(exit_code=1)
    assert [alert["text"] for alert in wandb_server.runs[0].alerts] == ["first", "other"]
    assert wandb.Api().run(f"p/{run.id}").state == "preempted"


@pytest.mark.parametrize(("failures", "rows"), [(5, 1), (6, 0)])
def test_the_fixture_limits_the_client_to_five_retries(wandb_server, failures, rows):
    wandb_server.fail("file_stream", 429, times=failures)
    log_values([1])
    assert len(wandb_server.assert_single_run().history) == rows
    assert bool(wandb_server.lost_requests) == (rows == 0)


def test_filters_follow_paths_and_compare_times_as_times(wandb_server):
    config = {"opt": {"lr": 1}, "a.b": 2, "sizes": [3, 4], "unset": None}
    log_values([1], config=config)
    in_an_hour = datetime.now(timezone.utc) + timedelta(hours=1)
    in_the_west = in_an_hour.astimezone(timezone(timedelta(hours=-11))).isoformat()
    for key, condition, count in [
        ("config.opt.value.lr", 1, 1),
        ("config.opt.lr", 2, 0),
        ("config.a.b.value", 2, 1),
        ("config.sizes.1", 4, 1),
        ("config.unset", {"$exists": True}, 1),
        ("config.absent", {"$exists": True}, 0),
        ("config.absent", None, 1),
        ("created_at", {"$lt": in_the_west}, 1),
        ("createdAt", {"$gt": in_the_west}, 0),
    ]:
        assert len(list(wandb.Api().runs("p", filters={key: condition}))) == count, key


@pytest.mark.parametrize("filters", [{"created_at": {"$gt": "noon"}}, {"state": {"$in": "failed"}}])
def test_a_filter_that_cannot_be_read_is_refused(wandb_server, filters):
    log_values([1])
    with pytest.raises(Exception, match="mock W&B server"):
        list(wandb.Api().runs("p", filters=filters))
    assert len(wandb_server.unanswered) == 1
    wandb_server.reset()
