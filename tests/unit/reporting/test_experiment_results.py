import pytest

from nextpick.config.experiments import Experiment, Variant
from tests.support.shop_history import build_shop_report, make_event, make_exposure
from tests.support.synthetic_events import START_TIME

NEW_SPLIT = {"control": 10, "treatment": 90}


@pytest.fixture
def report_test(tmp_path):
    return lambda exposures, *events: build_shop_report(tmp_path, exposures, events).experiments["test"]


def get_totals(experiment):
    return {name: (each.unit_count, each.order_count, each.revenue) for name, each in experiment.variants.items()}


def test_variant_has_all_spending_after_first_exposure(report_test):
    experiment = report_test(
        [make_exposure("treatment", time, user_id="u") for time in (10, 30)],
        make_event("purchase", 5, order_id="before", value=100),
        make_event("purchase", 20, "b", order_id="anonymous", value=1),
        make_event("purchase", 1e7, "c", "phone", user_id="u", order_id="much later", value=2),
        make_event("refund", 40, order_id="before", value=100),
    )
    assert get_totals(experiment) == {"control": (0, 0, 0), "treatment": (1, 2, 3)}


@pytest.mark.parametrize(
    ("timestamp", "arrival_time", "revenue"),
    [(10, 11, 3), (10, 10.2, 0), (9, 11, 0), (10.5, 10.5, 3), (10.499, 11, 0), (10.5002, 11, 0)],
)
def test_truncated_timestamp_follows_exposure_unless_it_arrived_earlier(report_test, timestamp, arrival_time, revenue):
    purchase = make_event("purchase", timestamp, value=3, arrived=START_TIME + arrival_time)
    assert report_test([make_exposure("control", 10.5004)], purchase).variants["control"].revenue == revenue


def test_visitor_who_logs_in_counts_once_in_first_variant(report_test):
    exposures = [make_exposure("control", 0), make_exposure("treatment", 5, user_id="u")]
    experiment = report_test(exposures, make_event("purchase", 9, user_id="u", value=3))
    assert get_totals(experiment) == {"control": (1, 1, 3), "treatment": (0, 0, 0)}


@pytest.mark.parametrize(("unit", "revenue"), [("user", 3), ("session", 0)])
def test_settings_give_unit_of_anonymous_exposures(tmp_path, unit, revenue):
    experiments = {"test": Experiment("home", dict.fromkeys(["control", "treatment"], Variant(50, "next")), unit)}
    events = [make_event("view", 1, user_id="u"), make_event("purchase", 9, session_id="phone", user_id="u", value=3)]
    report = build_shop_report(tmp_path, [make_exposure("control")], events, experiments=experiments)
    assert report.experiments["test"].variants["control"].revenue == revenue


def test_session_units_of_one_user_are_separate(report_test):
    experiment = report_test(
        [make_exposure(name, session_id=name, user_id="u", unit="session") for name in ("control", "treatment")],
        make_event("purchase", 9, session_id="treatment", user_id="u", value=3),
        make_event("purchase", 9, session_id="unexposed", user_id="u", value=50),
    )
    assert (experiment.unit, get_totals(experiment)) == ("session", {"control": (1, 0, 0), "treatment": (1, 1, 3)})


def test_revisions_are_not_mixed(report_test):
    experiment = report_test(
        [make_exposure("control", 0), make_exposure("treatment", 100, NEW_SPLIT, applied_time=99)],
        make_event("purchase", 50, order_id="old", value=1),
        make_event("purchase", 150, order_id="new", value=2),
    )
    assert [get_totals(each) for each in (experiment, *experiment.earlier_revisions)] == [
        {"control": (0, 0, 0), "treatment": (1, 1, 2)},
        {"control": (1, 1, 1), "treatment": (0, 0, 0)},
    ]


def build_experiment(report_test, counts):
    """`counts` has each variant's number of units and of buyers."""
    sessions = [
        (name, f"{name}{index}", index < buyer_count)
        for name, (count, buyer_count) in counts.items()
        for index in range(count)
    ]
    return report_test(
        [
            make_exposure(name, index * 60, session_id=session_id)
            for index, (name, session_id, _) in enumerate(sessions)
        ],
        *(make_event("purchase", 1e6, session_id=session_id, value=10) for _, session_id, buys in sessions if buys),
    )


def test_summary_names_leader(report_test):
    experiment = build_experiment(report_test, {"control": (500, 50), "treatment": (500, 150)})
    assert experiment.leader == "treatment"
    assert experiment.summary.startswith("treatment is ahead. treatment has higher conversion than control: +200.0% (")


def test_summary_asks_for_traffic(report_test):
    experiment = build_experiment(report_test, {"control": (500, 50), "treatment": (500, 55)})
    missing_count = experiment.required_unit_counts["conversion"] - 1000
    day_count = -(-missing_count * 999 * 60 // (1000 * 86400))
    assert experiment.summary.startswith(
        f"No variant is ahead. Detecting a 10% lift in conversion needs about {missing_count:,} more sessions "
        f"({day_count} days at the rate so far)."
    )


def test_summary_without_orders_asks_for_traffic(report_test):
    assert "More traffic is needed" in build_experiment(report_test, {"control": (50, 0), "treatment": (50, 0)}).summary


def test_mismatch_withholds_leader(report_test):
    experiment = build_experiment(report_test, {"control": (400, 40), "treatment": (600, 300)})
    assert (experiment.has_sample_ratio_mismatch, experiment.leader) == (True, None)
    assert experiment.summary.startswith("Sample-ratio mismatch")


def test_summary_after_full_rollout_asks_for_no_traffic(report_test):
    experiment = report_test([make_exposure("treatment", split={"control": 0, "treatment": 100})])
    assert experiment.summary == "There is nothing to compare: control gets 0% of the traffic."
