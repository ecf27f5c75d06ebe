"""Recording on which virtual GPUs a rank has put tensors."""

from pytest_ddp._probe.recorders import Recorder, Subscription
from pytest_ddp._virtual import driver
from pytest_ddp.trace.records import GpuUse


class GpuRecorder(Recorder):
    """The virtual GPUs keep count themselves, so it needs no hook."""

    def subscriptions(self) -> list[Subscription]:
        driver.process.placements.clear()
        return []

    def finish(self, *, is_complete: bool) -> None:
        process = driver.process
        own = process.selected_device if process.nccl_device is None else process.nccl_device
        if own is not None:
            others = {
                driver.identity_of(index): f"cuda:{index}, {origin}".removesuffix(", ")
                for index, origin in process.placements.items()
                if index != own
            }
            self.journal.record(GpuUse(driver.identity_of(own), others))
