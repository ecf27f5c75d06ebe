"""Every resolver is given a `Caller`. This module also builds the objects that they share."""

from dataclasses import dataclass
from urllib.parse import quote

from pytest_ddp._wandb.server.arguments import Arguments
from pytest_ddp._wandb.server.errors import checked_name
from pytest_ddp._wandb.server.executor import Object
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


def run_info(run: Run) -> Object:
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
