"""The `wandb_server` fixture.

    server/    the mock W&B server, in the pytest process
    hosting    starts that server for one test, and adds what it saw to the test's report
    client     points the wandb client at it, in each process that runs the test
    handle     `WandbServer`, the fixture's value, and the `WandbRun`s that a test reads back

"Server" always means the mock. The "wandb service" is the process that the real client starts, and
through which it sends its data.
"""
