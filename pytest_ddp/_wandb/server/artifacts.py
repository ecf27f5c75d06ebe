"""This module holds the server's record of one artifact, and works out its contents.

The contents are what the manifests say, and not what was uploaded: a client does not upload a file
that an earlier version already has.
"""

import hashlib
import json
from base64 import b64decode
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from pytest_ddp._wandb.server.errors import RequestRefused

MANIFEST = "wandb_manifest.json"
#: A FULL manifest lists every file. A PATCH lists one writer's share of a distributed artifact,
#: and an INCREMENTAL one lists what is added to an earlier version.
MANIFEST_TYPES = ("FULL", "PATCH", "INCREMENTAL")


@dataclass(eq=False)
class Manifest:
    """A list of files that a client has announced for an artifact."""

    #: The server's own id for the manifest.
    key: str
    type: str
    #: The version to which an INCREMENTAL manifest adds.
    base: "Artifact | None"
    #: The parsed file; None until it arrives.
    document: dict[str, Any] | None = None


@dataclass(eq=False)
class Artifact:
    """One version of an artifact. The versions that share a name form a collection."""

    #: The server's own id for the artifact.
    key: str
    entity: str
    project: str
    name: str
    type: str
    digest: str
    created_at: str
    #: The writers of a distributed artifact share this id.
    distributed_id: str | None = None
    #: The description, the metadata and other plain values, under their GraphQL names.
    fields: dict[str, Any] = field(default_factory=dict)
    #: The ids that clients have made up for the artifact, and for its collection.
    client_ids: set[str] = field(default_factory=set)
    #: The aliases take effect when the artifact is committed.
    aliases: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    manifests: list[Manifest] = field(default_factory=list)
    #: None until the artifact is committed, which also fills in the fields below.
    version: int | None = None
    #: The manifest's entry for each file or reference, by name.
    entries: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: The digest of each stored file. A reference has none.
    files: dict[str, str] = field(default_factory=dict)
    #: The digest of the manifest that lists all the entries.
    manifest_digest: str | None = None

    def add_tags(self, tags: list[str]) -> None:
        self.tags = list(dict.fromkeys([*self.tags, *tags]))

    def assemble(self, blobs: Container[str]) -> bytes:
        """Fill in the contents from the manifests that have arrived, and return a whole one."""
        entries: dict[str, dict[str, Any]] = {}
        document = None
        for manifest in self.manifests:
            if manifest.document is not None:
                document = manifest.document
                entries = _starting_point(manifest, entries) | document["contents"]
        if document is None:
            raise RequestRefused(400, f"the artifact {self.name} has no manifest; upload one first")
        self.files, self.entries = _stored_files(entries, blobs), entries
        if any(manifest.type != "FULL" for manifest in self.manifests):
            self.digest = _digest_of(entries)
        return json.dumps({**document, "contents": entries}).encode()


def _starting_point(manifest: Manifest, so_far: dict[str, Any]) -> dict[str, Any]:
    """Return the entries to which a manifest adds its own."""
    if manifest.type == "INCREMENTAL" and manifest.base is not None:
        return manifest.base.entries | so_far
    return {} if manifest.type == "FULL" else so_far


def _stored_files(entries: dict[str, dict[str, Any]], blobs: Container[str]) -> dict[str, str]:
    """Return the digest of each entry that is no reference, or refuse one that never arrived."""
    files = {name: b64decode(e["digest"]).hex() for name, e in entries.items() if not e.get("ref")}
    for name, digest in files.items():
        if digest not in blobs:
            raise RequestRefused(400, f"the manifest lists {name!r}, which was never uploaded")
    return files


def _digest_of(entries: dict[str, dict[str, Any]]) -> str:
    """Return the digest that the client would compute for an artifact with these entries."""
    lines = [f"{name}:{entries[name]['digest']}\n" for name in sorted(entries)]
    text = "wandb-artifact-manifest-v1\n" + "".join(lines)
    return hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()
