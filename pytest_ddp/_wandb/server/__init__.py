"""The mock W&B server. It runs in threads of the pytest process, so it outlives any rank.

A request passes through these modules in turn:

    transport     reads HTTP, and delays or drops the reply if a fault says so
    app           routes the request, and records it if it was lost or went unanswered
    executor      runs a GraphQL operation, starting from the fields in `root`
    run_api       reads and writes runs; `search` filters and sorts them
    artifact_api  reads and writes artifacts; `objects` has what both APIs share
    store         holds what the clients have sent; `runs` merges what one run's writers send
"""
