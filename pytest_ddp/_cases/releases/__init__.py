"""Running a case on an old release, in a pytest of its own with no network.

These processes take part, each started by the one above it:

    the outer pytest   `item` has `cache` install the release, and builds a `sandbox`
    a supervisor       `supervisor` cuts off the network, and cleans up
    the inner pytest   `startup` guards sockets and applies shims; `item` selects and records tests
"""
