"""Ports and stores, taken from the kernel so that no two runs share one."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager


def reserve_port() -> socket.socket:
    """Return a socket that keeps a port from other runs, yet lets the test listen on it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


@contextmanager
def hosted_store(*, on_loopback: bool = True) -> Iterator[int]:
    """Serve a store, as torchrun's agent does, and give its port."""
    from torch.distributed import TCPStore

    listener = listen(0, on_loopback=on_loopback)
    port = listener.getsockname()[1]
    # Left to itself, TCPStore listens on every interface. It takes the descriptor over.
    store = TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=False,  # In torch 2.6, the libuv server takes no descriptor.
    )
    try:
        yield port
    finally:
        del store


def listen(port: int, *, on_loopback: bool) -> socket.socket:
    """Listen on loopback, or else on every interface. Port 0 takes any free port."""
    if on_loopback:
        return socket.create_server(("127.0.0.1", port))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))
