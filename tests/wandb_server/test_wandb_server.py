"""These tests cover the mock server at the HTTP level, its isolation, and its part in reports."""

import gzip
import json
import select
import socket
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest
from harness import is_running

UPSERT = 'mutation { upsertBucket(input: {name: "r", modelName: "p"}) { bucket { id } } }'
STREAM = "/files/test-entity/p/r/file_stream"


def send(server, method, path, body=b"", headers=None):
    """Make one HTTP request of the server, and return the status and the decoded reply."""
    url = urlsplit(server.url)
    with closing(HTTPConnection(url.netloc, timeout=60)) as connection:
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method, url.path + path, body, headers or {})
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def rows(*lines, offset=0):
    """Return the body of a file_stream request that carries these lines of history."""
    return {"files": {"wandb-history.jsonl": {"offset": offset, "content": list(lines)}}}


def test_graphql_is_resolved_by_field(wandb_server):
    query = """
        query Mine($yes: Boolean = true, $no: Boolean) {
          me: viewer { ...Names  newField  email @include(if: $no)  id @include(if: $yes) }
        }
        fragment Names on User { ... on User { team: entity } }
    """
    assert send(wandb_server, "POST", "/graphql", {"query": query, "variables": {"no": False}}) == (
        200,
        {"data": {"me": {"team": "test-entity", "newField": None, "id": "test-entity"}}},
    )
    assert wandb_server.unanswered == ["Mine: the field viewer.newField was answered with null"]
    wandb_server.reset()


def test_whatever_is_not_honoured_is_named(wandb_server):
    upsert = """mutation Put {
        upsertBucket(input: {name: "r", modelName: "p", novel: 0, unset: null}) { inserted } }"""
    query = r"""query Get { project(name: "p") { run(name: "r") @cached {
        state(asOf: 1)  files(order: "name") { totalCount }
        sampledHistory(specs: ["{\"keys\": [\"x\"], \"smooth\": true}"]) } } }"""
    for text in (upsert, query):
        assert "data" in send(wandb_server, "POST", "/graphql", {"query": text})[1]
    body = {"files": {"new.jsonl": {"offset": 0, "content": ["x"]}}, "dropped": 3}
    assert send(wandb_server, "POST", STREAM, body)[0] == 200
    assert wandb_server.unanswered == [
        "Put: the argument upsertBucket(input.novel) was ignored",
        "Get: the argument project.run.files(order) was ignored",
        "Get: the argument project.run.sampledHistory(specs.smooth) was ignored",
        "Get: the argument project.run.state(asOf) was ignored",
        "Get: the directive @cached was ignored",
        "file_stream: the entry dropped was ignored",
        "file_stream: the file new.jsonl was ignored",
    ]
    wandb_server.reset()


def test_a_row_that_is_sent_again_is_not_lost(wandb_server):
    send(wandb_server, "POST", "/graphql", {"query": UPSERT})
    for line in ('{"x": NaN, "y": 1}', '{"y": 1, "x": NaN}'):
        send(wandb_server, "POST", STREAM, rows(line))
    assert (len(wandb_server.assert_single_run().history), wandb_server.lost_requests) == (1, [])


def test_bad_requests_are_refused_and_the_server_goes_on(wandb_server):
    key = send(wandb_server, "POST", "/graphql", {"query": UPSERT})[1]["data"]["upsertBucket"]
    upload = f"/upload/{key['bucket']['id']}/"
    leaves_its_folder = """mutation {
        createRunFiles(input: {projectName: "p", runName: "r", files: ["../x"]}) { runID } }"""
    for status, *request in [
        (400, "POST", "/graphql", b"\xff not json"),
        (400, "POST", "/graphql", [1]),
        (400, "POST", "/graphql", {"query": "{ unclosed"}),
        (400, "POST", "/graphql", {"query": "{ ...A } fragment A on Query { ...A }"}),
        (400, "POST", "/graphql", {"query": leaves_its_folder}),
        (400, "POST", STREAM, rows('{"kept": false}', "not json")),
        (400, "POST", STREAM, rows("{}", offset=-1)),
        (400, "POST", STREAM, b"not gzip", {"Content-Encoding": "gzip"}),
        (404, "POST", "/files/a/b/absent/file_stream", rows("{}")),
        (400, "PUT", upload + "../../x"),
        (400, "PUT", upload + "a%2F..%2F..%2Fx"),
        (400, "PUT", upload + "/absolute"),
        (400, "PUT", upload + "x", b"", {"Content-Length": "-1"}),
        (413, "PUT", upload + "x", b"", {"Content-Length": str((256 << 20) + 1)}),
        (404, "GET", "/elsewhere"),
    ]:
        assert send(wandb_server, *request)[0] == status, request
    packed = gzip.compress(json.dumps(rows('{"x": 1}')).encode())
    assert send(wandb_server, "POST", STREAM, packed, {"Content-Encoding": "gzip"})[0] == 200
    run = wandb_server.assert_single_run()
    assert (run.history, list(run.files)) == ([{"x": 1}], [])
    wandb_server.reset()


@pytest.mark.slow
def test_the_report_shows_runs_and_unanswered_requests(project):
    project.write(
        "test_it.py",
        """
        import os, urllib.request
        import wandb

        def test_crash(ddp, wandb_server):
            wandb.init(name=f"made-by-{ddp.rank}")
            ddp.gather(None)
            if ddp.rank == 1:
                os._exit(1)

        def test_unanswered(wandb_server):
            query = b'{"query": "query Novel { sweepsOfTheFuture { id } }"}'
            urllib.request.urlopen(wandb_server.url + "/graphql", query, timeout=60).close()

        def test_late(ddp, request):
            request.getfixturevalue("wandb_server")
        """,
    )
    run = project.run()
    sections = run.expect("test_crash", "failed").sections + run.output
    assert "made-by-0" in sections
    assert "unfinished" in sections
    run.expect("test_unanswered", "passed")
    assert "did not answer Novel: there is no sweepsOfTheFuture here" in run.output
    run.expect("test_late", "failed", "make it an argument of the test")


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_the_users_account_and_files_are_left_alone(project, tmp_path, workers):
    home, key = tmp_path / "home", "d" * 40
    project.write(
        "test_it.py",
        f"""
        import os, pathlib, urllib.error, urllib.request
        import psutil, pytest, wandb

        def use_wandb():
            assert wandb.login(key="e" * 40)
            with wandb.init() as run:
                artifact = wandb.Artifact("a", "t")
                artifact.add_file(__file__)
                run.log_artifact(artifact).wait().download()
                assert "{key}" not in repr(dict(run.settings))
            wandb.init()
            with pathlib.Path("services").open("a") as file:
                print(*(child.pid for child in psutil.Process().children()), file=file)

        def test_ordinary(wandb_server):
            use_wandb()
            assert wandb_server.runs[0].project == "uncategorized"

        def test_on_ranks(ddp, wandb_server):
            use_wandb()

        def test_driven(ddp_group, wandb_server):
            ddp_group.using(world_size=1).run(use_wandb)

        def test_other_hosts_are_refused(wandb_server):
            with pytest.raises(urllib.error.URLError, match="403"):
                urllib.request.build_opener().open("https://127.0.0.2:1/", timeout=60)
            assert "lets nothing leave" in wandb_server.unanswered[0]

        def test_the_environment_is_back():
            assert os.environ["WANDB_API_KEY"] == "{key}"
        """,
    )
    with socket.create_server(("127.0.0.1", 0)) as decoy:
        url = f"http://127.0.0.1:{decoy.getsockname()[1]}"
        (home / ".config" / "wandb").mkdir(parents=True)
        (home / ".netrc").write_text(f"machine 127.0.0.1 login user password {key}\n")
        (home / ".config/wandb/settings").write_text(f"[default]\nbase_url = {url}\nproject = own")
        before = {path: path.is_file() and path.read_bytes() for path in home.rglob("*")}
        environ = {
            **dict.fromkeys(["WANDB_BASE_URL", "WANDB_HTTP_PROXY", "HTTP_PROXY", "all_proxy"], url),
            **dict.fromkeys(["HOME", "WANDB_DIR", "WANDB_CACHE_DIR"], str(home)),
            **{"WANDB_API_KEY": key, "WANDB_MODE": "disabled", "WANDB_PROJECT": "own"},
            "no_proxy": "",
        }
        project.run(workers, env=environ).expect_all_passed()
        assert not select.select([decoy], [], [], 0)[0]
    assert {path: path.is_file() and path.read_bytes() for path in home.rglob("*")} == before
    services = list(map(int, (project.path / "services").read_text().split()))
    assert len(services) >= 4
    assert not [
        pid for pid in services if psutil.pid_exists(pid) and is_running(psutil.Process(pid))
    ]
