"""The mock W&B server. It runs in threads of the pytest process, so it outlives any rank.

A request passes through these modules in turn:

    transport    reads HTTP, and delays or drops the reply if a fault says so
    app          routes the request, and records it if it was lost or went unanswered
    executor     runs a GraphQL operation against `root_fields`, `run_fields` and `artifact_fields`
    store, runs  hold what the clients have sent

`snapshot` turns the store into plain data for the test's `WandbServer`.
"""
