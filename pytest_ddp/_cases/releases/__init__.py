"""Running a case on an old release: in a pytest of its own, cut off from the network."""
