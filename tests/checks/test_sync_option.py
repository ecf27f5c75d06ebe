"""`--ddp-check-sync`, which asks less of each test than the marker does."""


def test_the_option_leaves_unwrapped_models_alone_and_follows_a_fixtures(project):
    project.write(
        "test_it.py",
        """
        import gc
        import pytest
        import torch

        def train(model, rank):
            model(torch.full((1,), 1.0 + rank)).backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()

        @pytest.fixture
        def model():
            torch.nn.parallel.DistributedDataParallel(model := torch.nn.Linear(1, 1))
            gc.collect()
            return model

        def test_dropped(ddp, model):
            train(model, ddp.rank)

        def test_local(ddp):
            torch.manual_seed(0)
            train(torch.nn.Linear(1, 1), ddp.rank)
        """,
    )
    run = project.run("--ddp-check-sync", "--ddp-strict", "--ddp-backend=gloo", "-q", "-n1")
    assert "ddp: check_sync checked 1 of 2 tests; 1 passed with no training" in run.output
    run.expect("test_dropped", "failed", "replicas differ")
    run.expect("test_local", "passed")
