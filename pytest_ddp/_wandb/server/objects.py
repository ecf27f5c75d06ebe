"""The `Caller` that every resolver is given, and the objects that runs and artifacts share."""

import mimetypes
from base64 import b64encode
from dataclasses import dataclass
from pathlib import PureWindowsPath
from urllib.parse import quote

from pytest_ddp._wandb.server.executor import Arguments, Object, RequestRefused
from pytest_ddp._wandb.server.runs import StoredRun
from pytest_ddp._wandb.server.store import Store

#: W&B gives this as the MD5 digest of a file that a run does not have.
MISSING = "0"


@dataclass(frozen=True)
class Caller:
    """The client that sent a request, and the store that the request acts on."""

    store: Store
    #: None if the client is not in a rank.
    rank: int | None
    #: The client's own base URL. URLs made from it carry the rank, so faults can target uploads.
    url: str

    def named_run(self, inputs: Arguments) -> StoredRun:
        """Return the run that a mutation's input names, or refuse the request."""
        entity, project = inputs.get("entityName"), inputs.get("projectName")
        return self.store.get_run(entity, project, inputs["runName"])

    def upload_url(self, owner: str, name: str) -> str:
        """Return the URL to which this client uploads a file. `owner` is as in `Store.upload`."""
        return f"{self.url}/upload/{owner}/{quote(checked_name(name))}"


def run_info(run: StoredRun) -> Object:
    """Return the fields that identify a GraphQL `Run`."""
    project = project_info(run.entity, run.project)
    return {"__typename": "Run", "id": run.key, "name": run.id, "project": project}


def project_info(entity: str, project: str) -> Object:
    """Return the fields that identify a GraphQL `Project`."""
    return {
        "__typename": "Project",
        "id": f"{entity}/{project}",
        "internalId": f"{entity}/{project}",
        "name": project,
        "entityName": entity,
        "entity": {"id": entity, "name": entity},
    }


def file_object(caller: Caller, owner: str, name: str, digest: str) -> Object:
    """Return a GraphQL `File`. `owner` is the key of its run or of its artifact."""
    url = f"{caller.url}/blobs/{digest}"
    md5 = MISSING if digest == MISSING else b64encode(bytes.fromhex(digest)).decode()
    return {
        "__typename": "File",
        **_name_fields(name),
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
    return {**_name_fields(name), "uploadUrl": caller.upload_url(owner, name), "uploadHeaders": []}


def _name_fields(name: str) -> Object:
    """Return the fields that identify a GraphQL `File`. Its name serves for all of them."""
    return {"id": name, "name": name, "displayName": name, "storagePath": name}


def checked_name(name: str) -> str:
    """Return a file name unchanged, or refuse it if it is empty or could leave its folder."""
    # PureWindowsPath is the stricter parser: it splits at both kinds of slash, and knows drives.
    path = PureWindowsPath(name)
    if not name or "\0" in name or path.root or ".." in path.parts:
        raise RequestRefused(400, f"the file name {name!r} leaves its folder; use a relative name")
    return name
