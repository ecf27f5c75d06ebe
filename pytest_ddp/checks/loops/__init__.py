"""`check_data` and `check_rng`, which start in `monitor`."""
