"""The HTTP service. It runs in threads of the pytest process, so it outlives any rank."""
