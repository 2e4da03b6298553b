"""The baselines that need no release: trending items, transitions, and the mean rating with user and item biases."""

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from nextpick.data.chunked_frames import AnyFrame, to_chunked_frame
from nextpick.evaluation.cases import RankingCases
from nextpick.evaluation.confidence_intervals import Doubles
from nextpick.evaluation.splits import TrainTestSplit
from nextpick.serving.online.counts import RANKING_LENGTH, PopularityRanking
from nextpick.sessions.sessionizer import MAX_TRENDING_EVENTS
from nextpick.utils.arrays import Ints

TRENDING_HALF_LIFE = 50_000  # events, because a log need not have timestamps
TRENDING_WINDOW_SIZE = 10 * TRENDING_HALF_LIFE  # older events have decayed to almost nothing
# Each bias is shrunk as if it had this many more ratings at the mean.
ITEM_SHRINKAGE, USER_SHRINKAGE = 5, 10
BIAS_ITERATION_COUNT = 10
POPULARITY_WEIGHT = 20  # in transitions, which the items divide in proportion to their events


def compute_trending_items(sessions: AnyFrame) -> PopularityRanking:
    """Rank the items by their share of the latest `sessions`. As in a worker, a session counts once for an item."""
    is_early = pl.int_range(pl.len()).over("session") < MAX_TRENDING_EVENTS
    chunks = to_chunked_frame(sessions).select("session", "item_id", "moment")
    events = chunks.reduce_chunks(lambda rows: rows.sort("moment", maintain_order=True).tail(TRENDING_WINDOW_SIZE))
    events = events.filter(pl.struct("session", "item_id").is_first_distinct() & is_early)
    weight = 2.0 ** (pl.int_range(pl.len()) // TRENDING_HALF_LIFE)
    totals = events.with_columns(weight=weight).group_by("item_id", maintain_order=True).agg(pl.col("weight").sum())
    ranking = totals.sort("weight", descending=True, maintain_order=True)
    return ranking.with_columns((pl.col("weight") / pl.col("weight").sum()).round(8)).head(RANKING_LENGTH).rows()


def predict_with_transitions(sessions: pl.DataFrame, cases: RankingCases, count: int) -> Ints:
    """Return lists [cases, count] of the items that most often follow each query's last item in `sessions`.

    Popularity smooths the counts. A target ranks after every item that it ties with.
    """
    table, item_count = cases.item_table, len(cases.item_table.ids)
    items, is_transition = table.get_indices(sessions["item_id"]), np.diff(sessions["session"].to_numpy()) == 0
    pairs = items[:-1][is_transition], items[1:][is_transition]
    transitions = csr_array((np.ones(is_transition.sum()), pairs), (item_count, item_count))
    popularity = POPULARITY_WEIGHT * np.bincount(items, minlength=item_count) / max(1, len(items))
    popular_items = np.argsort(-popularity, kind="stable")[: np.count_nonzero(popularity)]
    last_items = table.get_indices(query.session[-1].item_id if query.session else "" for query in cases.queries)
    lists = np.zeros((len(cases), count), np.int64)
    for case, (last_item, targets) in enumerate(zip(last_items, cases.get_targets(np.arange(len(cases))), strict=True)):
        row = slice(*transitions.indptr[last_item : last_item + 2])
        excluded = table.get_indices(cases.excluded_item_ids[case] if cases.excluded_item_ids else ())
        successors, target_items = transitions.indices[row], cases.target_items[targets[targets >= 0]]
        candidates = np.union1d(successors, popular_items[: count + len(excluded) + len(target_items)])
        scores = popularity[candidates]
        scores[candidates.searchsorted(successors)] += transitions.data[row]
        ranked = candidates[np.lexsort((np.isin(candidates, target_items), -scores))]
        ranked = ranked[~np.isin(ranked, excluded)][:count]
        lists[case, : len(ranked)] = ranked
    return lists


def predict_with_biases(ratings: TrainTestSplit) -> Doubles:
    """Predict each test `value` as the training mean plus a user bias and an item bias, fitted alternately."""
    values, pairs = ratings.train["value"].to_numpy(), pl.concat(ratings)
    users, items = (pairs[name].rank("dense").to_numpy() for name in ("user_key", "item_id"))

    def fit_biases(indices: Ints, other_biases: Doubles, shrinkage: float) -> Doubles:
        train_indices, size = indices[: len(values)], indices.max() + 1
        sums = np.bincount(train_indices, values - values.mean() - other_biases[: len(values)], size)
        return (sums / (np.bincount(train_indices, minlength=size) + shrinkage))[indices]

    user_biases = item_biases = np.zeros(len(pairs))
    for _ in range(BIAS_ITERATION_COUNT):
        item_biases = fit_biases(items, user_biases, ITEM_SHRINKAGE)
        user_biases = fit_biases(users, item_biases, USER_SHRINKAGE)
    return (values.mean() + user_biases + item_biases)[len(values) :].clip(values.min(), values.max())
