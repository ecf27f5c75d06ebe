"""This package finds GPUs, chooses among them, and shares them with other runs on the host.

devices     lists the GPUs, by running `probe` in a process of its own
placement   chooses a backend and a number of GPUs for a test
leases      reserves that many GPUs
lock_files  are what leases are made of: any user can take them, and they name their holder
"""
