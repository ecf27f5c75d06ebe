"""`assert_survives_preemption`, which starts in `survives`."""
