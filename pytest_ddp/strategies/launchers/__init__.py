"""The `rank_environments` strategy: the variables that each launcher gives its processes."""
