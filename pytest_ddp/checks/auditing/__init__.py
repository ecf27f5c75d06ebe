"""The audit: every check of a whole job, with nothing asked of the user but its command line.

`main.py` has the public function and the order of the checks, and `auditor.py` what they share.
The checks are in `launches.py`, `orders.py`, `world_sizes.py` and `resuming.py`. `source.py` and
`arguments.py` work out what the user has not said, and `report.py` holds what comes of it all.
"""
