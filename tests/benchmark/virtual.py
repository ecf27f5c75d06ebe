"""What a DDP step costs on virtual GPUs."""

import statistics

from common import OURS, marked, run, write

STEPS = """
import time

@pytest.mark.parametrize("round_", range({rounds}))
@pytest.mark.parametrize("width", [32, 256])
def test_steps(ddp_group, width, round_):
    results = [ddp_group.using(device=device).run(train, width)[0] for device in ("cpu", "virtual")]
    assert torch.equal(results[0][1], results[1][1]), "the weights differ"
    print("STEP", width, results[0][0], results[1][0])

def train(width):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    model = nn.parallel.DistributedDataParallel(encoder.to(device))
    optimizer, times = torch.optim.AdamW(model.parameters()), []
    for batch in torch.randn(20, 8, 32, width) + dist.get_rank():
        began = time.process_time()
        optimizer.zero_grad()
        model(batch.to(device)).square().mean().backward()
        optimizer.step()
        times.append(time.process_time() - began)
    return sorted(times)[10], nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
"""


def step_cost(folder, rounds):
    path = write(folder, "steps", STEPS.format(rounds=rounds))
    rows = marked(run(folder, [*OURS, "-s", path])[1], "STEP")
    for width, target in ((32, 2), (256, 1.3)):
        plain, virtual = (statistics.median(r[n] for r in rows if r[0] == width) for n in (1, 2))
        print(
            f"width {width}: {plain * 1e3:.1f} ms on the CPU, {virtual * 1e3:.1f} ms on virtual "
            f"GPUs, with equal weights; ratio {virtual / plain:.2f} (target {target})"
        )
