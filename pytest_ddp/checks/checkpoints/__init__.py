"""Checks of saving and loading: that a run resumes exactly, and that only one rank writes."""
