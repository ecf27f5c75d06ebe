"""What the ranks did, and what a rule finds wrong with it.

A rule is a function from a `Trace` to `Finding`s. Give it to a test as `ddp(rules=[rule])`, or call
it on the trace that `ddp_group.record(job)` returns. Only the names below are public: the modules
of this package also hold the events and the journal, which change between releases.
"""

from pytest_ddp.trace.finding import Finding
from pytest_ddp.trace.views import Batch, Collective, FileAccess, RankTrace, Rule, Step, Trace

__all__ = ["Batch", "Collective", "FileAccess", "Finding", "RankTrace", "Rule", "Step", "Trace"]
