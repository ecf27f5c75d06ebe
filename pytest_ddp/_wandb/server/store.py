"""Everything that clients have sent."""

import hashlib
import uuid
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from pytest_ddp._wandb.server.errors import Refusal
from pytest_ddp._wandb.server.runs import Run

ENTITY = "test-entity"
DEFAULT_PROJECT = "uncategorized"
MANIFEST = "wandb_manifest.json"


@dataclass(eq=False)
class Artifact:
    key: str
    entity: str
    project: str
    name: str
    created_at: str
    #: The input of createArtifact.
    fields: dict[str, Any]
    aliases: list[str] = field(default_factory=list)
    #: None until it is committed.
    version: int | None = None
    files: dict[str, str | None] = field(default_factory=dict)
    manifest: dict[str, str | None] = field(default_factory=dict)


class Store:
    def __init__(self) -> None:
        self.runs: dict[str, Run] = {}
        self.artifacts: dict[str, Artifact] = {}
        #: Contents by their MD5.
        self.blobs: dict[str, bytes] = {}

    def find_run(self, entity: str | None, project: str | None, run_id: str) -> Run | None:
        wanted = entity or ENTITY, project or DEFAULT_PROJECT, run_id
        return next((r for r in self.runs.values() if (r.entity, r.project, r.id) == wanted), None)

    def run(self, entity: str | None, project: str | None, run_id: str) -> Run:
        if (found := self.find_run(entity, project, run_id)) is None:
            raise Refusal(404, f"there is no run {entity}/{project}/{run_id}")
        return found

    def add_run(
        self, entity: str | None, project: str | None, run_id: str, rank: int | None
    ) -> Run:
        run = Run(_key(), run_id, entity or ENTITY, project or DEFAULT_PROJECT, rank, _now())
        run.fields["displayName"] = f"run-{len(self.runs) + 1}"
        self.runs[run.key] = run
        return run

    def artifact(self, key: str) -> Artifact:
        if key not in self.artifacts:
            raise Refusal(404, f"there is no artifact with the id {key!r}")
        return self.artifacts[key]

    def versions(self, entity: str | None, project: str | None, name: str) -> list[Artifact]:
        """A collection's committed artifacts, oldest first."""
        wanted = entity or ENTITY, project or DEFAULT_PROJECT, name
        found = [a for a in self.artifacts.values() if (a.entity, a.project, a.name) == wanted]
        return sorted((a for a in found if a.version is not None), key=lambda a: a.version or 0)

    def find_artifact(self, entity: str | None, project: str | None, label: str) -> Artifact | None:
        name, _, alias = label.partition(":")
        for artifact in self.versions(entity, project, name):
            if (alias or "latest") in (
                *artifact.aliases,
                f"v{artifact.version}",
                artifact.fields["digest"],
            ):
                return artifact
        return None

    def add_artifact(
        self, entity: str, project: str, name: str, fields: dict[str, Any]
    ) -> Artifact:
        """Unchanged contents make no new version."""
        for artifact in self.versions(entity, project, name):
            if artifact.fields["digest"] == fields["digest"]:
                self.give_aliases(artifact, _aliases(fields))
                return artifact
        artifact = Artifact(_key(), entity, project, name, _now(), fields)
        self.artifacts[artifact.key] = artifact
        return artifact

    def commit(self, artifact: Artifact) -> None:
        if artifact.version is None:
            artifact.version = len(self.versions(artifact.entity, artifact.project, artifact.name))
            self.give_aliases(artifact, ["latest", *_aliases(artifact.fields)])

    def give_aliases(self, artifact: Artifact, aliases: list[str]) -> None:
        for other in self.versions(artifact.entity, artifact.project, artifact.name):
            other.aliases = [alias for alias in other.aliases if alias not in aliases]
        artifact.aliases += dict.fromkeys(aliases)

    def upload(self, owner: str, name: str, data: bytes) -> None:
        """`owner` is the key of a run or an artifact, or the latter's with "-manifest"."""
        if owner.endswith("-manifest"):
            files = self.artifact(owner.removesuffix("-manifest")).manifest
        else:
            files = (self.runs.get(owner) or self.artifact(owner)).files
        files[name] = digest = hashlib.md5(data, usedforsecurity=False).hexdigest()
        self.blobs[digest] = data


def _aliases(fields: dict[str, Any]) -> list[str]:
    return [entry["alias"] for entry in fields.get("aliases") or []]


def _key() -> str:
    return uuid.uuid4().hex


def _now() -> str:
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
