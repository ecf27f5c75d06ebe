"""Deciding whether two runs of samples have more in common than padding and chance explain."""

import math
from collections.abc import Sequence

#: The chance at which shared samples are no longer put down to a small range of values.
_UNLIKELY = 1e-3
#: Equal samples do occur in real data, but not this large a share of them.
_NATURAL_SHARE = 0.05
#: Fewer plain values than this may be in the same order by chance.
_SHORT = 4


def shared_samples(
    one: Sequence[int],
    other: Sequence[int],
    *,
    padding: int = 0,
    are_varied: bool = False,
    are_unique: bool = False,
    are_whole: bool = True,
) -> int:
    """Return how many samples the two have in common, or 0 if that shows no fault.

    `are_varied` is as in `Samples`, and `are_unique` says that equal keys are certainly one sample.
    Unless both `are_whole` epochs, a stream may have begun its next lap unseen, in which it rightly
    gives one rank what another has had. Then only samples in the same places count.
    """
    count, shared = min(len(one), len(other)), len(set(one) & set(other))
    in_place = sum(a == b for a, b in zip(one, other, strict=False))
    is_enough = shared > 1 and (are_varied or are_unique or count >= _SHORT)
    if is_enough and in_place >= 0.9 * count and (shared > 2 or in_place == count):
        return shared
    if not are_whole or (beyond := shared - padding) <= 0:
        return 0
    repeats = len(one) + len(other) - len(set(one)) - len(set(other))
    if not repeats and (are_unique or (are_varied and beyond >= _NATURAL_SHARE * count)):
        return shared
    is_all = not repeats and is_enough and shared == count
    return shared if is_all or _chance_of(beyond, repeats) < _UNLIKELY else 0


def _chance_of(between: int, within: int) -> float:
    """Return the chance of so many repeats between two runs, beside so few within them.

    If both draw at random from one range, a repeat is as likely to be of either kind.
    """
    total = between + within
    if total > 100:
        return math.erfc((between - within - 1) / math.sqrt(2 * total)) / 2
    return float(sum(math.comb(total, count) for count in range(between, total + 1)) / 2**total)
