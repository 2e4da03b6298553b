"""The range of plausible ratings. A rating outside it is an outlier, and its event counts as unrated."""

import numpy as np
from numpy.typing import ArrayLike

RatingRange = tuple[float, float]

MAX_MAGNITUDE = 1e12  # Sums of squared ratings must fit in float32.
MAX_RELATIVE_GAP = 2  # between a rating and the ratings already accepted, as a multiple of their scale
# The fraction of ratings at each end that does not seed the range. The second applies if the first leaves one value.
TAIL_FRACTIONS = 0.1, 0.01
# The intervals in which the maximum of a rating scale lies: thumbs or fractions, stars or points, and percentages.
SCALE_MAXIMUM_RANGES = (0.9, 1), (3, 10), (90, 100)
SCALE_MAXIMUM_QUANTILE = 0.99
MIN_UPPER_HALF_FRACTION = 0.15  # of the ratings on a scale. Counts have a long tail, so fewer lie in their upper half.


def fit_rating_range(ratings: ArrayLike) -> RatingRange:
    """Return the lowest and highest plausible rating, given `ratings`, in which NaN means unrated.

    The range starts at the central quantiles and extends to each next value until it meets a large gap. A threshold
    on the deviation would instead cut off the rare end of a skewed scale, or the tail of play counts.
    """
    values = np.asarray(ratings, np.float64)
    values = np.sort(values[np.abs(values) <= MAX_MAGNITUDE])
    if not len(values):
        return -MAX_MAGNITUDE, MAX_MAGNITUDE
    for tail_fraction in TAIL_FRACTIONS:
        tail_count = min(int(np.ceil(tail_fraction * len(values))), (len(values) - 1) // 2)
        low, high = float(values[tail_count]), float(values[-1 - tail_count])
        if low < high:
            break
    distinct_values = np.unique(values)
    for value in distinct_values[distinct_values < low][::-1].tolist():
        if value < add_margin(low, high)[0]:
            break
        low = value
    for value in distinct_values[distinct_values > high].tolist():
        if value > add_margin(low, high)[1]:
            break
        high = value
    return add_margin(low, high)


def fit_negative_threshold(ratings: ArrayLike) -> float | None:
    """Return the midpoint of the scale of `ratings`, below which a rating is negative. NaN means unrated.

    Return None if the values have no scale, as with play counts, or if the scale has its own negative numbers.
    """
    values = np.asarray(ratings, np.float64)
    min_rating, max_rating = fit_rating_range(values)
    values = values[(values >= min_rating) & (values <= max_rating)]
    if not len(values):
        return None
    low = np.quantile(values, 1 - SCALE_MAXIMUM_QUANTILE, method="lower")
    high = np.quantile(values, SCALE_MAXIMUM_QUANTILE, method="higher")
    if low < 0 or not any(start <= high <= end for start, end in SCALE_MAXIMUM_RANGES):
        return None
    # A scale starts at 1 or lower even if the log holds only its upper ratings.
    midpoint = float(min(low, 1) + high) / 2
    return midpoint if np.mean(values > midpoint) >= MIN_UPPER_HALF_FRACTION else None


def add_margin(low: float, high: float) -> RatingRange:
    """Return the range of plausible ratings, given that ratings from `low` to `high` are valid."""
    margin = MAX_RELATIVE_GAP * (max(high - low, min(abs(low), abs(high))) or 1)
    return max(low - margin, -MAX_MAGNITUDE), min(high + margin, MAX_MAGNITUDE)
