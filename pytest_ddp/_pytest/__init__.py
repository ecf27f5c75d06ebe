"""The pytest side of the controller: tests on ranks, the `ddp_group` fixture, and reports."""
