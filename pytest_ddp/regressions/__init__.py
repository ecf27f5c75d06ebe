"""Reported failures of distributed training, replayed with the real libraries."""
