"""Regression cases: their declarations, their table, and the releases that they name."""
