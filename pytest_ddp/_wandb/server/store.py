"""This module keeps, in memory, everything that clients have sent."""

import hashlib
import json
import uuid
from datetime import datetime, timezone

from pytest_ddp._wandb.server.artifacts import Artifact, Manifest
from pytest_ddp._wandb.server.errors import RequestRefused
from pytest_ddp._wandb.server.runs import Run

ENTITY = "test-entity"
DEFAULT_PROJECT = "uncategorized"


class Store:
    """Holds the runs and the artifacts by their keys, in order of creation, and their files.

    Where nothing matches, a `find_` method returns None and a `get_` method refuses the request.
    """

    def __init__(self) -> None:
        self.runs: dict[str, Run] = {}
        self.artifacts: dict[str, Artifact] = {}
        self.manifests: dict[str, Manifest] = {}
        #: The contents of every uploaded file, by their MD5 digest.
        self.blobs: dict[str, bytes] = {}
        #: When each of those contents last arrived.
        self.upload_times: dict[str, str] = {}

    def has_project(self, entity: str, project: str) -> bool:
        """Return whether a project exists. Its first run or artifact creates it."""
        members: list[Run | Artifact] = [*self.runs.values(), *self.artifacts.values()]
        return any((member.entity, member.project) == (entity, project) for member in members)

    def find_run(self, entity: str | None, project: str | None, run_id: str) -> Run | None:
        wanted = entity or ENTITY, project or DEFAULT_PROJECT, run_id
        return next((r for r in self.runs.values() if (r.entity, r.project, r.id) == wanted), None)

    def get_run(self, entity: str | None, project: str | None, run_id: str) -> Run:
        if (found := self.find_run(entity, project, run_id)) is None:
            path = f"{entity or ENTITY}/{project or DEFAULT_PROJECT}/{run_id}"
            raise RequestRefused(404, f"there is no run {path}")
        return found

    def add_run(
        self, entity: str | None, project: str | None, run_id: str, rank: int | None
    ) -> Run:
        run = Run(_new_key(), run_id, entity or ENTITY, project or DEFAULT_PROJECT, rank, _now())
        run.fields["displayName"] = f"run-{len(self.runs) + 1}"
        self.runs[run.key] = run
        return run

    def get_artifact(self, key: str) -> Artifact:
        if key not in self.artifacts:
            raise RequestRefused(404, f"there is no artifact with the id {key!r}")
        return self.artifacts[key]

    def committed(self, entity: str, project: str) -> list[Artifact]:
        """Return a project's committed artifacts, lowest version first."""
        found = [a for a in self.artifacts.values() if (a.entity, a.project) == (entity, project)]
        return sorted((a for a in found if a.version is not None), key=lambda a: a.version or 0)

    def versions(self, entity: str, project: str, name: str) -> list[Artifact]:
        """Return a collection's committed artifacts, oldest first."""
        return [artifact for artifact in self.committed(entity, project) if artifact.name == name]

    def find_artifact(self, entity: str, project: str, label: str) -> Artifact | None:
        """Find "NAME:ALIAS", "NAME:v0" or "NAME:DIGEST". A bare name means "NAME:latest"."""
        name, _, alias = label.partition(":")
        for artifact in self.versions(entity, project, name):
            if (alias or "latest") in [*artifact.aliases, f"v{artifact.version}", artifact.digest]:
                return artifact
        return None

    def find_distributed(
        self, entity: str, project: str, name: str, distributed_id: str
    ) -> Artifact | None:
        """Find the uncommitted artifact that the writers with this id are putting together."""
        wanted = entity, project, name, distributed_id, None
        for found in self.artifacts.values():
            if (
                found.entity,
                found.project,
                found.name,
                found.distributed_id,
                found.version,
            ) == wanted:
                return found
        return None

    def add_artifact(
        self, entity: str, project: str, name: str, type: str, digest: str
    ) -> Artifact:
        """Add an uncommitted artifact."""
        artifact = Artifact(_new_key(), entity, project, name, type, digest, _now())
        self.artifacts[artifact.key] = artifact
        return artifact

    def add_manifest(self, artifact: Artifact, type: str, base: Artifact | None) -> Manifest:
        manifest = Manifest(_new_key(), type, base)
        self.manifests[manifest.key] = manifest
        artifact.manifests.append(manifest)
        return manifest

    def commit(self, artifact: Artifact) -> None:
        """Give an artifact its contents, the next version number, "latest" and its own aliases."""
        if artifact.version is None:
            artifact.manifest_digest = self._add_blob(artifact.assemble(self.blobs))
            artifact.version = len(self.versions(artifact.entity, artifact.project, artifact.name))
            self.give_aliases(artifact, ["latest", *artifact.aliases])

    def give_aliases(self, artifact: Artifact, aliases: list[str]) -> None:
        """Give an artifact these aliases. If it is committed, take them from the other versions."""
        if artifact.version is not None:
            for other in self.versions(artifact.entity, artifact.project, artifact.name):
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
        self.blobs[digest], self.upload_times[digest] = data, _now()
        return digest


def _new_key() -> str:
    return uuid.uuid4().hex


def _now() -> str:
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
