"""Running a Hypothesis property across ranks.

The engine and the example database are in the controller, where they outlive a rank's crash.
Strategies run in the ranks, and ask the controller for each primitive choice.
"""
