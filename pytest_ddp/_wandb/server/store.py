"""This module keeps, in memory, everything that clients have sent."""

import hashlib
import uuid
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from pytest_ddp._wandb.server.errors import RequestRefused
from pytest_ddp._wandb.server.runs import Run

ENTITY = "test-entity"
DEFAULT_PROJECT = "uncategorized"
MANIFEST = "wandb_manifest.json"
#: In an upload URL, this follows the key of an artifact whose manifest is being sent.
MANIFEST_SUFFIX = "-manifest"


@dataclass(eq=False)
class Artifact:
    """One version of an artifact. The versions that share a name form a collection."""

    #: The server's own id for the artifact.
    key: str
    entity: str
    project: str
    name: str
    created_at: str
    #: The input of `createArtifact`, under its GraphQL names.
    fields: dict[str, Any]
    aliases: list[str] = field(default_factory=list)
    #: None until the artifact is committed.
    version: int | None = None
    #: The digest of each file; None from when its upload is announced until it arrives.
    files: dict[str, str | None] = field(default_factory=dict)
    manifest: dict[str, str | None] = field(default_factory=dict)


class Store:
    """Holds the runs and the artifacts by their keys, in order of creation, and their files.

    Where nothing matches, a `find_` method returns None and a `get_` method refuses the request.
    """

    def __init__(self) -> None:
        self.runs: dict[str, Run] = {}
        self.artifacts: dict[str, Artifact] = {}
        #: The contents of every uploaded file, by their MD5 digest.
        self.blobs: dict[str, bytes] = {}

    def find_run(self, entity: str | None, project: str | None, run_id: str) -> Run | None:
        wanted = entity or ENTITY, project or DEFAULT_PROJECT, run_id
        return next((r for r in self.runs.values() if (r.entity, r.project, r.id) == wanted), None)

    def get_run(self, entity: str | None, project: str | None, run_id: str) -> Run:
        if (found := self.find_run(entity, project, run_id)) is None:
            raise RequestRefused(404, f"there is no run {entity}/{project}/{run_id}")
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

    def versions(self, entity: str | None, project: str | None, name: str) -> list[Artifact]:
        """Return a collection's committed artifacts, oldest first."""
        wanted = entity or ENTITY, project or DEFAULT_PROJECT, name
        found = [a for a in self.artifacts.values() if (a.entity, a.project, a.name) == wanted]
        return sorted((a for a in found if a.version is not None), key=lambda a: a.version or 0)

    def find_artifact(self, entity: str | None, project: str | None, label: str) -> Artifact | None:
        """Find "NAME:ALIAS", "NAME:v0" or "NAME:DIGEST". A bare name means "NAME:latest"."""
        name, _, alias = label.partition(":")
        for artifact in self.versions(entity, project, name):
            labels = [*artifact.aliases, f"v{artifact.version}", artifact.fields["digest"]]
            if (alias or "latest") in labels:
                return artifact
        return None

    def add_artifact(
        self, entity: str, project: str, name: str, fields: dict[str, Any]
    ) -> Artifact:
        """Add an uncommitted artifact, or return the version that has the same contents."""
        for artifact in self.versions(entity, project, name):
            if artifact.fields["digest"] == fields["digest"]:
                self.give_aliases(artifact, _requested_aliases(fields))
                return artifact
        artifact = Artifact(_new_key(), entity, project, name, _now(), fields)
        self.artifacts[artifact.key] = artifact
        return artifact

    def commit(self, artifact: Artifact) -> None:
        """Give an artifact the next version number, the alias "latest" and its own aliases."""
        if artifact.version is None:
            artifact.version = len(self.versions(artifact.entity, artifact.project, artifact.name))
            self.give_aliases(artifact, ["latest", *_requested_aliases(artifact.fields)])

    def give_aliases(self, artifact: Artifact, aliases: list[str]) -> None:
        """Give an artifact these aliases, and take them from the other versions."""
        for other in self.versions(artifact.entity, artifact.project, artifact.name):
            other.aliases = [alias for alias in other.aliases if alias not in aliases]
        artifact.aliases.extend(dict.fromkeys(aliases))

    def upload(self, owner: str, name: str, data: bytes) -> None:
        """Store a file.

        `owner` is the key of a run or of an artifact. For a manifest, it is the artifact's key
        followed by `MANIFEST_SUFFIX`.
        """
        if owner.endswith(MANIFEST_SUFFIX):
            files = self.get_artifact(owner.removesuffix(MANIFEST_SUFFIX)).manifest
        else:
            files = (self.runs.get(owner) or self.get_artifact(owner)).files
        files[name] = digest = hashlib.md5(data, usedforsecurity=False).hexdigest()
        self.blobs[digest] = data


def _requested_aliases(fields: dict[str, Any]) -> list[str]:
    return [entry["alias"] for entry in fields.get("aliases") or []]


def _new_key() -> str:
    return uuid.uuid4().hex


def _now() -> str:
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
