"""Checks that the ranks hold equal replicas: `assert_in_sync`, and the parts of `check_sync`."""
