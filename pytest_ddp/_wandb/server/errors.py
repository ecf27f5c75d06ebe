"""The server raises these errors for the requests that it does not carry out."""

from pathlib import PureWindowsPath


class RequestRefused(Exception):
    """The request is at fault, and is answered with a 4xx status."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class UnsupportedQuery(Exception):
    """A valid GraphQL request asks for something that this server does not implement."""


def checked_name(name: str) -> str:
    """Return a file name unchanged, or refuse it if it is empty or could leave its folder."""
    # PureWindowsPath is the stricter parser: it splits at both kinds of slash, and knows drives.
    path = PureWindowsPath(name)
    if not name or "\0" in name or path.root or ".." in path.parts:
        raise RequestRefused(400, f"the file name {name!r} leaves its folder; use a relative name")
    return name
