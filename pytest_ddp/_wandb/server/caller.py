"""Who is asking, which every resolver needs."""

from base64 import b64encode
from dataclasses import dataclass
from urllib.parse import quote

from pytest_ddp._wandb.server.errors import checked_name
from pytest_ddp._wandb.server.executor import Object
from pytest_ddp._wandb.server.store import Store


@dataclass(frozen=True)
class Caller:
    store: Store
    rank: int | None
    #: The caller's own base URL, so that its uploads carry its rank too.
    url: str

    def upload_url(self, owner: str, name: str) -> str:
        return f"{self.url}/upload/{owner}/{quote(checked_name(name))}"

    def file(self, name: str, digest: str) -> Object:
        url = f"{self.url}/blobs/{digest}"
        return {
            "__typename": "File",
            **dict.fromkeys(("id", "name", "displayName", "storagePath"), name),
            **dict.fromkeys(("url", "directUrl"), url),
            **dict.fromkeys(("md5", "digest"), b64encode(bytes.fromhex(digest)).decode()),
            **dict.fromkeys(("mimetype", "updatedAt")),
            "sizeBytes": len(self.store.blobs[digest]),
        }

    def files(self, digests: dict[str, str | None], names: list[str] | None) -> list[Object]:
        return [
            self.file(name, digest)
            for name, digest in digests.items()
            if digest is not None and (not names or name in names)
        ]


def project_info(entity: str, project: str) -> Object:
    return {
        **dict.fromkeys(("id", "internalId"), f"{entity}/{project}"),
        "name": project,
        "entityName": entity,
        "entity": {"id": entity, "name": entity},
    }
