"""These resolvers answer the GraphQL fields that list the files of a run or of an artifact."""

import mimetypes
import re
from base64 import b64encode

from pytest_ddp._wandb.server.arguments import Arguments
from pytest_ddp._wandb.server.caller import Caller
from pytest_ddp._wandb.server.executor import Object, paginate
from pytest_ddp._wandb.server.runs import Run

#: W&B gives this as the MD5 digest of a file that a run does not have.
MISSING = "0"
_LIKE_WILDCARDS = {"%": ".*", "_": "."}


def run_files(caller: Caller, run: Run, arguments: Arguments) -> Object:
    """Return a page of a run's files. A file that is asked for by name is listed even if absent."""
    arrived = [name for name, digest in run.files.items() if digest is not None]
    names = _matching(arguments.get("names") or arrived, arguments.get("pattern"))
    files = [file_object(caller, run.key, name, run.files.get(name) or MISSING) for name in names]
    return paginate(files, arguments)


def file_object(caller: Caller, owner: str, name: str, digest: str) -> Object:
    """Return a GraphQL `File`. `owner` is the key of its run or of its artifact."""
    url = f"{caller.url}/blobs/{digest}"
    md5 = MISSING if digest == MISSING else b64encode(bytes.fromhex(digest)).decode()
    return {
        "__typename": "File",
        **name_fields(name),
        "url": lambda args: caller.upload_url(owner, name) if args.get("upload") else url,
        "directUrl": url,
        "md5": md5,
        "digest": md5,
        "mimetype": lambda _: mimetypes.guess_type(name)[0],
        "updatedAt": caller.store.upload_times.get(digest),
        "sizeBytes": len(caller.store.blobs.get(digest, b"")),
    }


def upload_target(caller: Caller, owner: str, name: str) -> Object:
    """Return a GraphQL `File` that has yet to be uploaded."""
    return {**name_fields(name), "uploadUrl": caller.upload_url(owner, name), "uploadHeaders": []}


def name_fields(name: str) -> Object:
    """Return the fields that identify a GraphQL `File`. Its name serves for all of them."""
    return {"id": name, "name": name, "displayName": name, "storagePath": name}


def _matching(names: list[str], pattern: str | None) -> list[str]:
    """Return the names that match a pattern in the syntax of SQL's LIKE; without one, all."""
    if not pattern:
        return names
    tokens = re.findall(r"\\.|.", re.sub(r"(?<!\\)%+", "%", pattern), re.DOTALL)
    regex = "".join(_LIKE_WILDCARDS.get(token) or re.escape(token[-1]) for token in tokens)
    return [name for name in names if re.fullmatch(regex, name, re.DOTALL)]
