"""Everything that clients have sent, kept in memory: runs, artifacts and their files.

An artifact's contents are what its manifests say, and not what was uploaded: a client does not
upload a file that an earlier version already has.
"""

import hashlib
import json
import uuid
from base64 import b64decode
from collections.abc import Container
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any, NamedTuple

from pytest_ddp._wandb.server.executor import RequestRefused
from pytest_ddp._wandb.server.runs import StoredRun

ENTITY = "test-entity"
DEFAULT_PROJECT = "uncategorized"
MANIFEST = "wandb_manifest.json"
#: A FULL manifest lists every file. A PATCH lists one writer's share of a distributed artifact,
#: and an INCREMENTAL one lists what is added to an earlier version.
MANIFEST_TYPES = ("FULL", "PATCH", "INCREMENTAL")


class Collection(NamedTuple):
    """The path that all versions of an artifact share."""

    entity: str
    project: str
    name: str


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
    """One version of an artifact."""

    #: The server's own id for the artifact.
    key: str
    collection: Collection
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
            name = self.collection.name
            raise RequestRefused(400, f"the artifact {name} has no manifest; upload one first")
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


class Store:
    """Holds the runs and the artifacts by their keys, in order of creation, and their files.

    Where nothing matches, a `find_` method returns None and a `get_` method refuses the request.
    """

    def __init__(self) -> None:
        self.runs: dict[str, StoredRun] = {}
        self.artifacts: dict[str, Artifact] = {}
        self.manifests: dict[str, Manifest] = {}
        #: The contents of every uploaded file, by their MD5 digest.
        self.blobs: dict[str, bytes] = {}
        #: When each of those contents last arrived.
        self.upload_times: dict[str, str] = {}

    def has_project(self, entity: str, project: str) -> bool:
        """Return whether a project exists. Its first run or artifact creates it."""
        paths = [(run.entity, run.project) for run in self.runs.values()]
        return (entity, project) in paths + [a.collection[:2] for a in self.artifacts.values()]

    def find_run(self, entity: str | None, project: str | None, run_id: str) -> StoredRun | None:
        wanted = entity or ENTITY, project or DEFAULT_PROJECT, run_id
        return next((r for r in self.runs.values() if (r.entity, r.project, r.id) == wanted), None)

    def get_run(self, entity: str | None, project: str | None, run_id: str) -> StoredRun:
        if (found := self.find_run(entity, project, run_id)) is None:
            path = f"{entity or ENTITY}/{project or DEFAULT_PROJECT}/{run_id}"
            raise RequestRefused(404, f"there is no run {path}")
        return found

    def add_run(
        self, entity: str | None, project: str | None, run_id: str, rank: int | None
    ) -> StoredRun:
        run = StoredRun(
            new_key(), run_id, entity or ENTITY, project or DEFAULT_PROJECT, rank, now()
        )
        run.fields["displayName"] = f"run-{len(self.runs) + 1}"
        self.runs[run.key] = run
        return run

    def get_artifact(self, key: str) -> Artifact:
        if key not in self.artifacts:
            raise RequestRefused(404, f"there is no artifact with the id {key!r}")
        return self.artifacts[key]

    def committed(self) -> list[Artifact]:
        """Return the committed artifacts, lowest version first."""
        found = [artifact for artifact in self.artifacts.values() if artifact.version is not None]
        return sorted(found, key=lambda artifact: artifact.version or 0)

    def committed_among(self, keys: list[str]) -> list[Artifact]:
        return [self.artifacts[key] for key in keys if self.artifacts[key].version is not None]

    def versions(self, collection: Collection) -> list[Artifact]:
        """Return a collection's committed artifacts, oldest first."""
        return [artifact for artifact in self.committed() if artifact.collection == collection]

    def find_version(self, collection: Collection, alias: str) -> Artifact | None:
        """Find a version by an alias, by its number as in "v0", or by its digest."""
        for artifact in self.versions(collection):
            if alias in [*artifact.aliases, f"v{artifact.version}", artifact.digest]:
                return artifact
        return None

    def commit(self, artifact: Artifact) -> None:
        """Give an artifact its contents, the next version number, "latest" and its own aliases."""
        if artifact.version is None:
            artifact.manifest_digest = self._add_blob(artifact.assemble(self.blobs))
            artifact.version = len(self.versions(artifact.collection))
            self.give_aliases(artifact, ["latest", *artifact.aliases])

    def give_aliases(self, artifact: Artifact, aliases: list[str]) -> None:
        """Give an artifact these aliases. If it is committed, take them from the other versions."""
        if artifact.version is not None:
            for other in self.versions(artifact.collection):
                other.aliases = [alias for alias in other.aliases if alias not in aliases]
        artifact.aliases = list(dict.fromkeys([*artifact.aliases, *aliases]))

    def upload(self, owner: str, name: str, data: bytes) -> None:
        """Store a file. `owner` is the key of a run, of an artifact or of a manifest."""
        if owner in self.manifests:
            self.manifests[owner].document = json.loads(data)
        elif owner in self.runs:
            self.runs[owner].files[name] = self._add_blob(data)
        else:
            self.get_artifact(owner)
            self._add_blob(data)

    def _add_blob(self, data: bytes) -> str:
        digest = hashlib.md5(data, usedforsecurity=False).hexdigest()
        self.blobs[digest], self.upload_times[digest] = data, now()
        return digest


def new_key() -> str:
    return uuid.uuid4().hex


def now() -> str:
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
