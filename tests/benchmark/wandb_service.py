"""The cost of `wandb_server`, against wandb's offline mode and by volume."""

import statistics

from common import OURS, marked, run, write


def against_offline(folder, rounds):
    body = f"""
    import time
    import wandb

    def log_ten():
        with wandb.init() as run:
            for step in range(10):
                run.log({{"loss": step}})

    @pytest.fixture
    def timed(request):
        start = time.perf_counter()
        yield
        print("\\n" + request.node.callspec.params["mode"].upper(), time.perf_counter() - start)

    @pytest.fixture
    def offline(monkeypatch, tmp_path):
        # The settings with which the server's client runs, so that only the mode differs.
        from pytest_ddp._wandb.client import client_variables

        for name, value in client_variables("http://127.0.0.1:1", tmp_path).items():
            monkeypatch.setenv(name, str(tmp_path) if name.endswith("_DIR") else value)
        monkeypatch.setenv("WANDB_MODE", "offline")
        yield
        wandb.teardown()

    @pytest.mark.parametrize("mode", ["offline", "wandb_server"])
    @pytest.mark.parametrize("turn", range({4 * rounds + 1}))
    def test_it(timed, request, mode, turn):
        request.getfixturevalue(mode)
        log_ten()
    """
    output = run(folder, [*OURS, "-s", write(folder, "wandb", body)])[1]
    offline, ours = (
        statistics.median(row[0] for row in marked(output, tag)[1:])
        for tag in ("OFFLINE", "WANDB_SERVER")
    )
    print(f"init, ten logs, finish: {ours:.3f} s; offline {offline:.3f} s: {ours / offline:.2f}x")


def volume(folder, rounds):
    body = """
    import time
    import wandb

    def log(count):
        with wandb.init() as run:
            for step in range(count):
                run.log({"step": step})

    @pytest.mark.parametrize("count", [5_000, 10_000, 20_000])
    def test_it(ddp_group, wandb_server, count):
        group = ddp_group.using(world_size=8)
        group.run(int)
        start = time.process_time()
        group.run(log, count)
        spent = time.process_time() - start
        logged = [[row["step"] for row in run.history] for run in wandb_server.runs]
        whole = logged.count(list(range(count)))
        print("\\nRESULT", count, whole, spent)
    """
    output = run(folder, [*OURS, "-s", write(folder, "rows", body)])[1]
    print("rows per rank  complete runs of 8  CPU time of the server's process  per row")
    for count, whole, spent in marked(output, "RESULT"):
        print(f"{count:13.0f}  {whole:18.0f}  {spent:30.2f} s  {spent / count / 8e-6:4.1f} us")
