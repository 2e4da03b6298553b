from collections import Counter

import pytest
from scipy.stats import chisquare

from nextpick.config.experiments import Experiment, Variant
from nextpick.experiments import assignment as canaries
from nextpick.experiments.placements import PlacementExperiments

USER_IDS = [str(number) for number in range(20_000)]
MIN_P_VALUE = 0.001


def create_experiments(name="test", unit="user", **percents):
    percents = percents or {"control": 50, "treatment": 50}
    variants = {variant_name: Variant(float(percent), "next") for variant_name, percent in percents.items()}
    return PlacementExperiments({name: Experiment("home", variants, unit)})


def assign_users(experiments, user_ids=USER_IDS):
    return [experiments.assign_variant("home", user_id, None).variant for user_id in user_ids]


def assert_independent_halves(first_variants, second_variants):
    counts = Counter(zip(first_variants, second_variants, strict=True))
    assert len(counts) == 4
    assert chisquare(list(counts.values())).pvalue > MIN_P_VALUE


def test_variants_get_their_percents():
    counts = Counter(assign_users(create_experiments(control=69.5, unused=0, a=30, b=0.5)))
    assert counts.keys() == {"control", "a", "b"}
    assert chisquare([counts["control"], counts["a"], counts["b"]], [13_900, 6000, 100]).pvalue > MIN_P_VALUE


def test_assignment_is_same_in_every_process_and_version():
    assert "".join(name[0] for name in assign_users(create_experiments(), USER_IDS[:16])) == "cctcctccttcccctc"


def test_experiments_are_independent():
    assert_independent_halves(assign_users(create_experiments("test1")), assign_users(create_experiments("test2")))


def test_experiment_is_independent_of_canary():
    canary_variants = [canaries.assign_variant(1, 50, user_id).variant for user_id in USER_IDS]
    assert_independent_halves(assign_users(create_experiments("1")), canary_variants)


def test_raising_percent_keeps_users_of_variant():
    before, after = (assign_users(create_experiments(control=100 - percent, new=percent)) for percent in (10, 50))
    assert ("new", "control") not in zip(before, after, strict=True)


@pytest.mark.parametrize(
    ("unit", "user_id", "session_id", "expected_unit"),
    [
        ("user", "0", "2", "user"),
        ("user", None, "2", "session"),
        ("session", "0", "2", "session"),
        ("session", "0", None, "user"),
    ],
)
def test_other_id_is_assigned_only_if_unit_id_is_missing(unit, user_id, session_id, expected_unit):
    variants = dict(zip(["user", "session"], assign_users(create_experiments(), ["0", "2"]), strict=True))
    assert variants["user"] != variants["session"]
    exposure = create_experiments(unit=unit).assign_variant("home", user_id, session_id).exposure
    assert (exposure.unit, exposure.variant) == (expected_unit, variants[expected_unit])


def test_request_without_ids_gets_control_and_is_not_exposed():
    assignment = create_experiments(treatment=99, control=1).assign_variant("home", None, None)
    assert (assignment.variant, assignment.exposure) == ("control", None)


def test_other_placement_has_no_assignment():
    assert create_experiments().assign_variant("cart", "u", None) is None


def test_definition_id_changes_with_split_and_unit_but_not_variant_order():
    options = {}, {"treatment": 50, "control": 50}, {"unit": "session"}, {"control": 90, "treatment": 10}
    ids = [create_experiments(**each).assign_variant("home", "u", "s").exposure.definition_id for each in options]
    assert [ids.index(definition_id) for definition_id in ids] == [0, 0, 2, 3]
