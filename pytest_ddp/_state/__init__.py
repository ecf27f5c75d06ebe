"""Naming, storing and comparing tensors."""
