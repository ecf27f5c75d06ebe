"""How much rank 0's peak memory grows during each check, in sizes of the model."""

from common import OURS, marked, run, write

TESTS = """
    import contextlib, re
    from pytest_ddp import checks

    DDP = nn.parallel.DistributedDataParallel
    MEGABYTES = 128
    pytestmark = [pytest.mark.ddp(fresh=True), pytest.mark.parametrize("layers", [1, 8])]

    def make(layers):
        width = int((MEGABYTES * 2**18 / layers) ** 0.5)
        return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))

    def train(model, optimizer=None):
        model.zero_grad()
        model(torch.ones(1, next(model.parameters()).shape[1])).sum().backward()
        (optimizer or torch.optim.SGD(model.parameters(), 1e-6)).step()

    def status(name):
        return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024

    @contextlib.contextmanager
    def measuring():
        open("/proc/self/clear_refs", "w").write("5")  # It resets the peak.
        before = status("VmRSS")
        yield
        if dist.get_rank() == 0:
            print("PEAK", (status("VmHWM") - before) / MEGABYTES)

    def gradients(layers, reduce):
        batch = torch.randn(4, int((MEGABYTES * 2**18 / layers) ** 0.5))
        loss = lambda model, rows: reduce(model(rows).square().mean(1))
        checks.assert_matches_single_process(lambda: make(layers), loss, batch)

    def test_plain_training(layers):
        with measuring():
            model = DDP(make(layers))
            train(model), train(model)

    def test_gradients_pass(layers):
        with measuring():
            gradients(layers, torch.mean)

    def test_gradients_fail(layers):
        with measuring(), pytest.raises(AssertionError):
            gradients(layers, torch.sum)

    def test_in_sync_fails(layers):
        model = make(layers)
        with measuring(), pytest.raises(AssertionError):
            checks.assert_in_sync(model)

    @pytest.mark.ddp(check_sync=True)
    def test_check_sync(layers):
        with measuring():
            model = DDP(make(layers))
            train(model), train(model)

    def test_resumes(layers):
        save = lambda model, folder: dist.get_rank() or torch.save(model.state_dict(), folder / "a")
        load = lambda model, folder: model.load_state_dict(torch.load(folder / "a"))
        with measuring():
            checks.assert_resumes(lambda: DDP(make(layers)), lambda m, n: train(m), save, load)
"""
NAMES = [
    "DDP training with no check",
    "assert_matches_single_process, passing",
    "assert_matches_single_process, failing",
    "assert_in_sync, failing (the model is there before)",
    "DDP training with check_sync",
    "assert_resumes",
]


def measure(folder, rounds):
    _, output = run(folder, [*OURS, "-s", write(folder, "memory", TESTS)])
    peaks = [row[0] for row in marked(output, "PEAK")]
    print(f"{'a model of 128 MB (target 4)':54}one layer  eight layers")
    for name, one, eight in zip(NAMES, peaks[::2], peaks[1::2], strict=True):
        print(f"{name:54}{one:8.1f}x{eight:13.1f}x")
