"""Diagnosing deadlocks and mismatches, as a pure function of what the ranks recorded."""
