"""The mock W&B server. It runs in threads of the pytest process, so it outlives any rank.

A request passes through these modules in turn:

    transport    reads HTTP, and delays or drops the reply if a fault says so
    app          routes the request, and records it if it was lost or went unanswered
    executor     runs a GraphQL operation, starting from `root_fields`
    arguments    notes the arguments that no resolver has read
    *_mutations  are the resolvers that write runs and artifacts
    *_fields     are the resolvers that read them, their histories and their files
    store        holds what the clients have sent, as `runs` with their `lines`, and `artifacts`

`snapshot` turns the store into plain data for the test's `WandbServer`.
"""
