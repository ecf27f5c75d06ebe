"""Regression cases: tests that replay a reported bug.

hooks        the options, the marker and the fixture; it imports the rest only when needed
declaration  parses the `ddp_case` marker, and defines `OldRelease`
collection   checks the collected cases, and adds a test for each old release
handle       `RegressionCase`, the fixture's value, which judges a `reproduces` block
table        carries each test's result to the end of the run, and builds the closing table
releases/    installs an old release, and runs a case on it
"""
