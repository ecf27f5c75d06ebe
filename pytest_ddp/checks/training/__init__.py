"""`assert_same_training`, which starts in `same`."""
