"""torch's `distributed_test` on Gloo, as torch's own `test_distributed_spawn.py` sets it up.

`compare_with_torch.py` runs it with and without the plugin.
"""

import os

import pytest

os.environ.setdefault("BACKEND", "gloo")
os.environ.setdefault("WORLD_SIZE", "3")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

from torch.testing._internal.distributed import distributed_test as theirs


@pytest.mark.ddp
class TestDistBackendWithSpawn(theirs.TestDistBackend, theirs.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._spawn_processes()
