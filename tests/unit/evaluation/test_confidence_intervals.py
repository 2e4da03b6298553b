from math import isnan

import numpy as np
import pytest
from scipy import stats

from nextpick.evaluation.confidence_intervals import estimate_mean


def test_difference_matches_paired_t_interval_over_clusters():
    first, second = np.random.default_rng(0).random((2, 20))
    clusters = np.arange(20).repeat(7)
    difference = estimate_mean(first[clusters], clusters) - estimate_mean(second[clusters], clusters)
    interval = difference.value - difference.margin, difference.value + difference.margin
    assert interval == pytest.approx(stats.ttest_rel(first, second).confidence_interval())


def test_single_cluster_has_no_margin():
    assert isnan(estimate_mean(np.arange(20), np.zeros(20, int)).margin)
