"""The key-value stores at which ranks on several machines meet. The bridge holds them.

A rank reaches them by a Unix socket in a private folder, which on an agent's machine leads into the
tunnel. torch's TCPStore would answer anyone.
"""

import socket
import threading
from contextlib import closing, suppress

from pytest_ddp._protocol.channel import SEND_TIMEOUT, Channel
from pytest_ddp._protocol.cluster import StoreAnswer, StoreCall


class Stores:
    """One store for each group of ranks. Each connection makes one call, in a thread of its own."""

    def __init__(self) -> None:
        self._by_name: dict[str, _Store] = {}

    def listen(self, listener: socket.socket) -> None:
        """Answer all who connect, from now on."""
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def answer(self, connection: socket.socket) -> None:
        """Answer the call that comes on this connection, and close it."""
        threading.Thread(target=self._answer, args=(Channel(connection),), daemon=True).start()

    def drop(self, name: str) -> None:
        self._by_name.pop(name, None)

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):  # The listener has been shut down.
            while True:
                self.answer(listener.accept()[0])

    def _answer(self, channel: Channel) -> None:
        with closing(channel):
            if isinstance(call := channel.receive_within(SEND_TIMEOUT), StoreCall):
                channel.send(self._by_name.setdefault(call.store, _Store()).answer(call))


class _Store:
    """The operations of torch's `Store`. A value is text, with one character for each byte."""

    def __init__(self) -> None:
        self._values: dict[str, str] = {}
        self._changed = threading.Condition()

    def answer(self, call: StoreCall) -> StoreAnswer:
        with self._changed:
            try:
                return StoreAnswer(getattr(self, call.operation)(*call.arguments))
            except ValueError as error:
                return StoreAnswer(None, str(error))

    def update(self, values: dict[str, str]) -> None:
        self._values.update(values)
        self._changed.notify_all()

    def wait(self, keys: list[str], seconds: float) -> bool:
        return self._changed.wait_for(lambda: all(key in self._values for key in keys), seconds)

    def get(self, keys: list[str], seconds: float) -> list[str] | None:
        return [self._values[key] for key in keys] if self.wait(keys, seconds) else None

    def add(self, key: str, amount: int) -> int:
        total = int(self._values.get(key, 0)) + amount
        self.update({key: str(total)})
        return total

    def append(self, key: str, value: str) -> None:
        self.update({key: self._values.get(key, "") + value})

    def compare_set(self, key: str, expected: str, desired: str) -> str:
        if self._values.get(key, "") == expected:
            self.update({key: desired})
        return self._values.get(key, expected)

    def delete(self, key: str) -> bool:
        return self._values.pop(key, None) is not None

    def count(self) -> int:
        return len(self._values)
