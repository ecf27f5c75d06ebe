"""A rank of a later run, which compares each update with the first run's, and then takes that over.

So every step starts from the same weights in both runs, and rounding cannot build up. A gradient
that differs by rounding alone is replaced too, because Adam would turn the noise in one that should
be zero into a full step.
"""

import math
from dataclasses import replace

import torch

from pytest_ddp._state import tensors
from pytest_ddp._state.compare import Gap, Tolerance
from pytest_ddp._state.hashing import digest_tensor
from pytest_ddp._state.state_entries import matches_any
from pytest_ddp.checks.training.messages import Difference, RankTraining, TrainingPlan
from pytest_ddp.checks.training.pairing import Pairing, Partner
from pytest_ddp.checks.training.storage import StoredParameter, Summary
from pytest_ddp.checks.training.updates import Tracked

_HERE, _THERE = "{here}", "{there}"
#: The share of a gradient by which one activation on the other side of a kink may move it.
_SLIGHT = 2e-2
_MOST_DIFFERENCES, _MOST_RATES = 400, 200
_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class Follower:
    """The `Role` in every run but the first."""

    def __init__(self, plan: TrainingPlan) -> None:
        self._plan = plan
        self._pairing = Pairing([StoredParameter(pieces) for pieces in plan.baseline or []])
        self._partners: dict[Tracked, Partner | None] = {}
        self._differences: list[Difference] = []
        #: The first step with a difference that is not slight. Later ones are not compared.
        self._failed_at = math.inf
        #: The largest sizes of a gradient and of an update so far, beside which rounding is small.
        self._largest_gradient = self._largest_change = 0.0
        self._summaries: dict[Tracked, Summary] = {}
        #: How each gradient of this step differs, where that is by more than rounding.
        self._gradient_faults: dict[Tracked, Difference] = {}
        self._tolerance = Tolerance.for_dtype(torch.float64)

    def before_step(self, stepped: list[Tracked], precision: torch.dtype) -> None:
        self._pair([one for one in stepped if one not in self._partners])
        compared = {
            one: partner
            for one in stepped
            if (partner := self._partners[one])
            and one.updates <= min(partner.stored.first.updates, self._failed_at)
        }
        self._summaries = {one: p.stored.summary(one.updates) for one, p in compared.items()}
        self._gradient_faults = {}
        for one, summary in self._summaries.items():
            elements = compared[one].stored.elements
            self._largest_gradient = max(self._largest_gradient, _size(summary.gradient, elements))
            self._largest_change = max(self._largest_change, _size(summary.change, elements))
        epsilons = [torch.finfo(precision).eps, *(one.epsilon for one in self._summaries.values())]
        self._tolerance = tolerance_for(max(epsilons), self._plan.rtol)
        for one, partner in compared.items():
            self._compare_gradient(one, partner)

    def after_step(self, stepped: list[Tracked], precision: torch.dtype) -> None:
        for one, summary in self._summaries.items():
            partner = self._partners[one]
            assert partner is not None
            self._compare_rate(one, partner, summary)
            gap = partner.stored.measure(one.values, partner.offsets, "values", one.updates)
            change = _size(summary.change, partner.stored.elements)
            is_off = not self._allows(one, gap, change)
            fault = self._gradient_faults.get(one)
            if fault is not None and (is_off or one.has_final_gradient):
                self._note(one, fault)
            elif is_off:
                text = f"differs {gap.describe(_HERE, _THERE)}"
                found = Difference(one.updates, "update", one.name, text, _share(gap.error, change))
                self._note(one, replace(found, settings=_other_settings(one, partner)))
            partner.stored.copy_into(one.values, partner.offsets, "values", one.updates)
        self._summaries = {}

    def finish(self, result: RankTraining) -> None:
        for one, partner in self._partners.items():
            if partner is None:
                continue
            first = partner.stored.first
            result.updates.append([partner.position, one.updates])
            if first.whole_shape != list(one.parameter.shape) and not result.wrapper:
                result.model_ranks = result.data_ranks
            if one.updates == first.updates < self._failed_at and not one.parameter.is_meta:
                gap = partner.stored.measure(one.values, partner.offsets, "end", 0)
                if gap.size_of_other and not self._allows(one, gap, self._largest_change):
                    text = f"differs {gap.describe(_HERE, _THERE)}"
                    self._note(one, Difference(one.updates, "end", one.name, text))
        result.differences = self._differences

    def _pair(self, new: list[Tracked]) -> None:
        """Pair by values first, so that no partner is taken by one that only has its name."""
        self._partners |= {one: self._pairing.by_values(one) for one in new}
        for one in (one for one in new if self._partners[one] is None):
            if (partner := self._pairing.by_name(one)) is None:
                kind = tensors.dtype_and_shape(one.parameter)
                text = f"({kind}) is trained {_HERE}, and nothing like it is {_THERE}"
                self._note(one, Difference(1, "unpaired", one.name, text))
                continue
            self._partners[one] = partner
            gap = partner.stored.measure(one.values, partner.offsets, "values", 0)
            text = f"begins with other values: it differs {gap.describe(_HERE, _THERE)}"
            if (dtype := tensors.dtype_name(one.values.dtype)) != partner.stored.first.dtype:
                text = f"is {dtype} {_HERE}, and {partner.stored.first.dtype} {_THERE}"
            self._note(one, Difference(1, "start", one.name, text))

    def _compare_gradient(self, one: Tracked, partner: Partner) -> None:
        gradient, summary = one.gradient, self._summaries[one]
        if gradient is None or not summary.has_gradient:
            return  # The update itself shows whether that matters.
        gap = partner.stored.measure(gradient, partner.offsets, "gradient", one.updates)
        size = _size(summary.gradient, partner.stored.elements)
        is_slight = gap.error <= _SLIGHT * size
        is_rounding = self._tolerance.allows(gap.error, size, self._largest_gradient)
        if not is_rounding:
            self._gradient_faults[one] = Difference(
                one.updates,
                "gradient",
                one.name,
                f"gets a gradient that differs {gap.describe(_HERE, _THERE)}",
                _share(gap.error, size),
                factor=gap.factor(self._tolerance.relative),
                elements=gradient.numel(),
                piece=f"{partner.position} {partner.offsets}",
                gradient=digest_tensor(gradient),
                values=digest_tensor(one.values),
                is_slight=is_slight,
            )
        if is_rounding or (is_slight and one.has_final_gradient):
            partner.stored.copy_into(gradient, partner.offsets, "gradient", one.updates)

    def _compare_rate(self, one: Tracked, partner: Partner, summary: Summary) -> None:
        ours, theirs = one.rate, summary.rate
        if math.isclose(ours, theirs, rel_tol=1e-6, abs_tol=1e-15) or math.isnan(ours + theirs):
            return
        last = min(partner.stored.first.updates, one.updates + _MOST_RATES)
        is_new = not any(known.kind == "rate" for known in self._differences)
        later = (partner.stored.summary(n).rate for n in range(one.updates, last + 1) if is_new)
        text = f"is {ours:.8g} {_HERE}, and {theirs:.8g} {_THERE}"
        self._note(one, Difference(one.updates, "rate", one.name, text, rates=[ours, *later]))

    def _allows(self, one: Tracked, gap: Gap, change: float) -> bool:
        rounding = torch.finfo(one.values.dtype).eps * gap.size_of_other
        rounding = rounding if math.isfinite(rounding) else 0.0
        return self._tolerance.allows(gap.error - rounding, change, self._largest_change)

    def _note(self, one: Tracked, difference: Difference) -> None:
        if matches_any(one.name, self._plan.ignore):
            return
        if not difference.is_slight:
            self._failed_at = min(self._failed_at, difference.step)
        if len(self._differences) < _MOST_DIFFERENCES * (1 if difference.is_slight else 2):
            self._differences.append(difference)


def tolerance_for(epsilon: float, rtol: float | None) -> Tolerance:
    """Return the tolerance for arithmetic of this precision, or for the user's `rtol`."""
    dtype = next((one for one in _DTYPES if epsilon <= torch.finfo(one).eps), torch.float8_e4m3fn)
    usual = Tolerance.for_dtype(dtype)
    return usual if rtol is None else Tolerance(rtol, usual.floor * rtol / usual.relative)


def _size(sum_of_squares: float, elements: int) -> float:
    return math.sqrt(sum_of_squares / elements)


def _share(error: float, size: float) -> float:
    return error / size if size else math.inf


def _other_settings(one: Tracked, partner: Partner) -> str:
    theirs = partner.stored.first.settings
    for name, value in one.settings.items() if one.updates == 1 else ():
        if theirs.get(name, value) != value:
            return f"the optimizer's {name} is {value} {_HERE}, and {theirs[name]} {_THERE}"
    return ""
