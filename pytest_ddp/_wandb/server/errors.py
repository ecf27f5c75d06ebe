"""Refusing requests."""

from pathlib import PureWindowsPath


class Refusal(Exception):
    """Answered with a 4xx status."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Unanswerable(Exception):
    """A sound request for something that this service does not do."""


def checked_name(name: str) -> str:
    # A Windows path is split at both kinds of slash, and knows drives.
    path = PureWindowsPath(name)
    if not name or "\0" in name or path.root or ".." in path.parts:
        raise Refusal(400, f"the file name {name!r} leaves its folder; use a relative name")
    return name
