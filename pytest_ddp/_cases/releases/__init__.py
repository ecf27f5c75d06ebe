"""This package runs a case on an old release, in a pytest of its own with no network.

These processes take part, each started by the one above it:

    the outer pytest   `item` has `cache` install the release, and builds a `sandbox`
    a supervisor       `process` starts `supervisor`, which cuts off the network and cleans up
    the inner pytest   `startup` guards sockets and applies shims; `job` selects and records tests

`release` defines `OldRelease`, by which a case names what to install.
"""
