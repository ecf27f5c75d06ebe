"""The roots of GraphQL's queries and mutations."""

from collections.abc import Callable
from functools import partial
from typing import Any

from pytest_ddp._wandb.server import artifact_fields, run_fields
from pytest_ddp._wandb.server.caller import Caller, project_info
from pytest_ddp._wandb.server.executor import Object, connection
from pytest_ddp._wandb.server.runs import Run
from pytest_ddp._wandb.server.search import search
from pytest_ddp._wandb.server.store import DEFAULT_PROJECT, ENTITY

Arguments = dict[str, Any]
Mutation = Callable[[Caller, Arguments], Object]

_MUTATIONS: dict[str, Mutation] = {
    "upsertBucket": run_fields.upsert_bucket,
    "createRunFiles": run_fields.create_run_files,
    "markRunFilesUploaded": lambda caller, given: {"success": True},
    "notifyScriptableRunAlert": run_fields.alert,
    "createArtifact": artifact_fields.create,
    "createArtifactManifest": artifact_fields.create_manifest,
    "updateArtifactManifest": artifact_fields.create_manifest,
    "createArtifactFiles": artifact_fields.create_files,
    "commitArtifact": artifact_fields.commit,
    "updateArtifact": artifact_fields.update,
    "useArtifact": artifact_fields.use,
}
_VIEWER = {
    **dict.fromkeys(("id", "name", "username", "entity"), ENTITY),
    "email": "test@example.com",
    "flags": "{}",
    "admin": False,
    "deletedAt": None,
    **dict.fromkeys(("teams", "apiKeys"), connection([], {})),
}
_SERVER_INFO = {
    "features": [],
    "cliVersionInfo": {"max_cli_version": "999.0.0"},
    "latestLocalVersionInfo": {
        "outOfDate": False,
        "latestVersionString": "0.0.0",
        "versionOnThisInstanceString": "0.0.0",
    },
}
#: What older clients learn by introspection before they use it.
_PROBED = {
    "Query": ["serverInfo", "viewer"],
    "Mutation": list(_MUTATIONS),
    "ServerInfo": list(_SERVER_INFO),
}


def mutations(caller: Caller) -> Object:
    def apply(mutation: Mutation, arguments: Arguments) -> Object:
        return mutation(caller, arguments["input"])

    return {name: partial(apply, mutation) for name, mutation in _MUTATIONS.items()}


def queries(caller: Caller) -> Object:
    def artifact(arguments: Arguments) -> Object | None:
        found = caller.store.artifacts.get(arguments["id"])
        return artifact_fields.artifact_object(caller, found) if found else None

    return {
        "viewer": _VIEWER,
        "serverInfo": _SERVER_INFO,
        # No organization, ever: some make the client contact a cloud's metadata address.
        "organization": None,
        "entity": lambda a: {
            "name": a["name"],
            "organization": None,
            "xxhashDigestsEnabled": False,
        },
        **dict.fromkeys(("project", "model"), partial(_project, caller)),
        "artifact": artifact,
        "clientIDMapping": lambda a: artifact_fields.client_id_mapping(caller, a["clientID"]),
        "__type": lambda a: {
            "name": a["name"],
            "fields": [{"name": name} for name in _PROBED.get(a["name"], [])],
            "inputFields": [],
        },
    }


def _project(caller: Caller, arguments: Arguments) -> Object:
    entity, name = arguments.get("entityName") or ENTITY, arguments.get("name") or DEFAULT_PROJECT

    def run(given: Arguments) -> Object | None:
        found = caller.store.find_run(entity, name, given["name"])
        return run_fields.run_object(caller, found) if found else None

    def matching(given: Arguments) -> list[Run]:
        own = [r for r in caller.store.runs.values() if (r.entity, r.project) == (entity, name)]
        return search(own, given.get("filters"), given.get("order"))

    return {
        **project_info(entity, name),
        **dict.fromkeys(("readOnly", "acceptsSummaryDelta"), False),
        **dict.fromkeys(("run", "bucket"), run),
        "runCount": lambda a: len(matching(a)),
        "runs": lambda a: connection([run_fields.run_object(caller, r) for r in matching(a)], a),
        **artifact_fields.project_fields(caller, entity, name),
    }
