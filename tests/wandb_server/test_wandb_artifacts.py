"""These tests cover artifacts that build on others, and editing and listing artifacts."""

from datetime import timedelta

import pytest
import wandb


@pytest.fixture(autouse=True)
def everything_is_answered(wandb_server):
    """Fail any test in this file that leaves something unanswered."""
    yield
    assert wandb_server.unanswered == []


def with_files(artifact, *names):
    for name in names:
        with artifact.new_file(name) as file:
            file.write(f"in {name}")
    return artifact


def model(*names, **options):
    return with_files(wandb.Artifact("m", "model", **options), *names)


def read(alias="latest"):
    return wandb.Api().artifact(f"p/m:{alias}")


def assert_latest_holds(server, folder, *names):
    """Check the latest version's files in its manifest, in a download and in the run's record."""
    artifact, wanted = read(), {name: f"in {name}".encode() for name in names}
    assert (set(artifact.manifest.entries), artifact.file_count) == (set(names), len(names))
    assert artifact.digest == artifact.manifest.digest()
    artifact.download(folder, skip_cache=True)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == wanted
    assert dict(server.runs[-1].artifacts[-1].files) == wanted


def test_a_distributed_artifact_has_the_files_of_its_own_writers(wandb_server, tmp_path):
    with wandb.init(project="p", group="g") as run:
        run.upsert_artifact(model("earlier"))
        run.finish_artifact(model())
        run.upsert_artifact(model("stray"), distributed_id="another")
        run.upsert_artifact(model("a"))
    with wandb.init(project="p", group="g") as run:
        run.upsert_artifact(model("b"))
        assert read().version == "v0"
        run.finish_artifact(model("c"), aliases=["whole"])
    assert read("whole").version == "v1"
    assert_latest_holds(wandb_server, tmp_path, "a", "b", "c")


def test_an_incremental_artifact_adds_to_the_latest_version(wandb_server, tmp_path):
    with wandb.init(project="p") as run:
        for name in ("a", "b", "c"):
            run.log_artifact(model(name, incremental=True)).wait()
    assert set(read("v1").manifest.entries) == {"a", "b"}
    assert_latest_holds(wandb_server, tmp_path, "a", "b", "c")


def test_a_draft_keeps_the_files_that_it_does_not_remove(wandb_server, tmp_path):
    with wandb.init(project="p") as run:
        draft = run.log_artifact(model("kept", "removed")).wait().new_draft()
        draft.remove("removed")
        run.log_artifact(with_files(draft, "added"))
    assert_latest_holds(wandb_server, tmp_path, "kept", "added")


def test_tags_aliases_and_other_values_can_be_edited(wandb_server):
    with wandb.init(project="p") as run:
        run.log_artifact(model("a"), aliases=["best", "stale"], tags=["kept", "old"]).wait()
        run.log_artifact(model("b"), aliases=["moved"]).wait()
    first = read("v0")
    assert sorted(first.tags) == ["kept", "old"]
    first.tags, first.aliases = ["kept", "new"], ["best", "moved"]
    first.description, first.metadata, first.ttl = "text", {"epoch": 1}, timedelta(days=1)
    first.save()
    first = read("moved")
    assert (first.version, sorted(first.tags)) == ("v0", ["kept", "new"])
    assert (first.description, first.metadata, first.ttl.days) == ("text", {"epoch": 1}, 1)
    aliases = [set(artifact.aliases) for artifact in wandb_server.runs[0].artifacts]
    assert aliases == [{"best", "moved"}, {"latest"}]


def test_an_alias_cannot_hide_a_version(wandb_server):
    with wandb.init(project="p") as run:
        run.log_artifact(model("a")).wait()
        run.log_artifact(model("b"), aliases=["v0"]).wait()
    assert [artifact.aliases for artifact in wandb_server.runs[0].artifacts] == [[], ["latest"]]
    assert "aliases.alias" in wandb_server.unanswered[0]
    wandb_server.reset()


def test_versions_files_and_lineage_are_listed():
    with wandb.init(project="p") as run:
        run.log_artifact(model("a"), tags=["good"]).wait()
        run.log_artifact(model("a", "b")).wait()
        run.use_artifact("m:v0")
    api = wandb.Api()
    assert [found.name for found in api.artifacts("model", "p/m", per_page=1)] == ["m:v1", "m:v0"]
    assert [found.version for found in api.artifacts("model", "p/m", tags=["good"])] == ["v0"]
    assert sorted(file.name for file in list(read().files(per_page=1))) == ["a", "b"]
    assert [file.size for file in read().files(names=["b"])] == [4]
    (kind,) = api.artifact_types("p")
    assert (kind.name, [collection.name for collection in kind.collections()]) == ("model", ["m"])
    assert (read().logged_by().id, read().used_by()) == (run.id, [])
    assert [user.id for user in read("v0").used_by()] == [run.id]
    with pytest.raises((ValueError, TypeError, wandb.errors.CommError)):
        list(api.artifacts("dataset", "p/m"))


def test_new_metadata_for_unchanged_contents_is_named_as_ignored(wandb_server):
    with wandb.init(project="p") as run:
        for epoch in (1, 2):
            run.log_artifact(model("a", metadata={"epoch": epoch})).wait()
    assert [artifact.metadata for artifact in wandb_server.runs[0].artifacts] == [{"epoch": 1}]
    (entry,) = wandb_server.unanswered
    assert entry.endswith("the argument createArtifact(input.metadata) was ignored")
    wandb_server.reset()
