"""How similar the lists of the feed `similar` are, beside those of `itemknn` with `als`, and of popularity."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl
from scipy.sparse import csr_array
from sklearn.preprocessing import normalize

from benchmarks.datasets import SETTINGS, Dataset
from benchmarks.options import create_parser, create_result_writer, get_dataset
from nextpick.config.feeds import Feed
from nextpick.config.settings import Settings
from nextpick.data.event_files import EventFile
from nextpick.data.event_labels import build_event_labels
from nextpick.data.metadata_files import read_side_features
from nextpick.evaluation.cases import ItemTable
from nextpick.evaluation.splits import TIME_ORDER, TrainTestSplit, split_events
from nextpick.recommender import Recommender
from nextpick.records.metadata import SideFeatures
from nextpick.training.candidate import build_release
from nextpick.training.job import TrainingJob
from nextpick.utils.arrays import Ints

K = 10
DATASETS = "ml-100k", "jdata-sample"
# By row name: the feed, and whether it is given the items' metadata.
VARIANTS = {
    "popular": (Feed(("popular",)), False),
    "itemknn + als": (Feed(("itemknn", "als")), False),
    "similar, without metadata": (Feed(), False),
    "similar": (Feed(), True),
}


def list_similar_items(feed: Feed, train: pl.DataFrame, side_features: SideFeatures, table: ItemTable) -> Ints:
    """Train `feed`, and return the lists [items, K] of each item of the catalogue of `table`."""
    settings = Settings(device="cpu", explore=0, feeds={"similar": feed})
    job = TrainingJob("similar", settings.get_feed("similar"), side_features, settings, lambda *_: None)
    item_ids = table.ids[1 : table.catalogue_size + 1]
    responses = Recommender(build_release(job, train), settings).recommend_many([[each] for each in item_ids], count=K)
    return np.stack([np.zeros(K, np.int64), *(table.get_indices(response.items) for response in responses)])


def score_lists(
    lists: Ints, table: ItemTable, split: TrainTestSplit, categories: Sequence[set[str]]
) -> dict[str, float]:
    """Score the list of each event of `split.test` that has a known item and is followed by another item."""
    test = split.test.sort("user_key", *TIME_ORDER)
    users, items = test["user_key"].rle_id().to_numpy(), table.get_indices(test["item_id"])
    is_case = (users[1:] == users[:-1]) & (items[1:] != items[:-1]) & (items[:-1] <= table.catalogue_size)
    queries, next_items = items[:-1][is_case], items[1:][is_case]
    sources, results = queries.repeat(K), lists[queries].ravel()
    counts = np.bincount(table.get_indices(split.train["item_id"]))
    percentiles = (pl.Series(counts).rank().to_numpy() - 1) / table.catalogue_size
    audiences = normalize(csr_array((np.ones(len(items)), (items, users))).sign().astype(float))
    audiences.resize((len(table.ids), audiences.shape[1]))
    pairs = ((categories[source], categories[result]) for source, result in zip(sources, results, strict=True))
    return {
        "category_overlap": np.mean([len(first & second) / max(1, len(first | second)) for first, second in pairs]),
        "popularity_percentile": percentiles[results].mean(),
        "query_popularity_percentile": percentiles[queries].mean(),
        "coverage": len(np.unique(lists[1:])) / table.catalogue_size,
        "held_out_cosine": (audiences[sources] * audiences[results]).sum() / len(results),
        "next_item_recall": (lists[queries] == next_items[:, None]).any(axis=1).mean(),
    }


def compare_variants(dataset: Dataset, is_validation: bool) -> dict[str, dict[str, float]]:
    test_events = None if is_validation else dataset.read_events("test")
    split = split_events("topn", dataset.read_events("train"), test_events, SETTINGS.session_timeout)
    is_positive = build_event_labels(split.train, SETTINGS, split.test).is_positive
    positives = TrainTestSplit(*(events.filter(is_positive) for events in split))
    table = ItemTable(positives.train["item_id"], positives.test["item_id"])
    side_features = read_side_features(EventFile(dataset.get_path("items")), None, None)
    categories = [set(side_features.items.get(item_id, {}).get("categories", ())) for item_id in table.ids]
    rows = {}
    for name, (feed, has_metadata) in VARIANTS.items():
        lists = list_similar_items(feed, split.train, side_features if has_metadata else SideFeatures(), table)
        rows[name] = score_lists(lists, table, positives, categories)
    return rows


def main() -> None:
    parser = create_parser(__doc__, DATASETS)
    parser.add_argument("--validation", action="store_true", help="test on a part of the training file")
    arguments = parser.parse_args()
    results = create_result_writer("similar", arguments, has_documented_method=not arguments.validation)
    for name in arguments.only:
        results.write_entry(name, compare_variants(replace(get_dataset(arguments), name=name), arguments.validation))


if __name__ == "__main__":
    main()
