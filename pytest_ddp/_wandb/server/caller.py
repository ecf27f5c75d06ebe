"""Every resolver is given a `Caller`. This module also builds the objects that they share."""

from base64 import b64encode
from dataclasses import dataclass
from urllib.parse import quote

from pytest_ddp._wandb.server.errors import checked_name
from pytest_ddp._wandb.server.executor import Arguments, Object
from pytest_ddp._wandb.server.runs import Run
from pytest_ddp._wandb.server.store import Store


@dataclass(frozen=True)
class Caller:
    """The client that sent a request, and the store that the request acts on."""

    store: Store
    #: None if the client is not in a rank.
    rank: int | None
    #: The client's own base URL. URLs made from it carry the rank, so faults can target uploads.
    url: str

    def named_run(self, inputs: Arguments) -> Run:
        """Return the run that a mutation's input names, or refuse the request."""
        entity, project = inputs.get("entityName"), inputs.get("projectName")
        return self.store.get_run(entity, project, inputs["runName"])

    def upload_url(self, owner: str, name: str) -> str:
        """Return the URL to which this client uploads a file. `owner` is as in `Store.upload`."""
        return f"{self.url}/upload/{owner}/{quote(checked_name(name))}"

    def _file_object(self, name: str, digest: str) -> Object:
        url = f"{self.url}/blobs/{digest}"
        md5 = b64encode(bytes.fromhex(digest)).decode()
        return {
            "__typename": "File",
            **file_name_fields(name),
            "url": url,
            "directUrl": url,
            "md5": md5,
            "digest": md5,
            "mimetype": None,
            "updatedAt": None,
            "sizeBytes": len(self.store.blobs[digest]),
        }

    def file_objects(self, digests: dict[str, str | None], names: list[str] | None) -> list[Object]:
        """Return the files that have arrived as GraphQL `File`s; given `names`, only those."""
        return [
            self._file_object(name, digest)
            for name, digest in digests.items()
            if digest is not None and (not names or name in names)
        ]


def file_name_fields(name: str) -> Object:
    """Return the fields that identify a GraphQL `File`. Its name serves for all of them."""
    return {"id": name, "name": name, "displayName": name, "storagePath": name}


def project_info(entity: str, project: str) -> Object:
    """Return the fields that identify a GraphQL `Project`."""
    return {
        "id": f"{entity}/{project}",
        "internalId": f"{entity}/{project}",
        "name": project,
        "entityName": entity,
        "entity": {"id": entity, "name": entity},
    }
