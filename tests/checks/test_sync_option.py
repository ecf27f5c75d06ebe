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

        KEPT = torch.nn.Linear(1, 1)

        def test_wraps(ddp):
            train(torch.nn.parallel.DistributedDataParallel(KEPT), ddp.rank)

        def test_has_nothing_to_do_with_it(ddp):
            KEPT.bias.data += ddp.rank

        def test_trains_it_again(ddp):
            train(KEPT, ddp.rank)
        """,
    )
    run = project.run("--ddp-check-sync", "--ddp-strict", "--ddp-backend=gloo", "-q", "-n1")
    assert "ddp: check_sync checked 3 of 5 tests; 2 passed with no training" in run.output
    run.expect("test_dropped", "failed", "replicas differ")
    run.expect("test_local", "passed")
    run.expect("test_has_nothing_to_do_with_it", "passed")
    run.expect("test_trains_it_again", "failed", "replicas differ")
