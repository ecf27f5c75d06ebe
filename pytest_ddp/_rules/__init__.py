"""Judging what the ranks recorded. Nothing here touches a process or reads a clock."""
