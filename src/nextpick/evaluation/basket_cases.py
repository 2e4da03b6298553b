"""The cases of the task `basket`, which also gate a feed based on carts."""

from math import ceil, nan

import numpy as np
import polars as pl

from nextpick.data.orders import select_multi_item_orders
from nextpick.evaluation.cases import ItemTable, RankingCases, iter_interactions
from nextpick.serving.batches import RecommendationQuery

MAX_CART_SIZE = 3
# Several draws from each order reduce the variance of a small test set, and leave the expected metrics the same.
MAX_DRAW_COUNT, SUFFICIENT_CASE_COUNT = 5, 10_000


def build_basket_cases(orders: pl.DataFrame, item_table: ItemTable | None = None) -> RankingCases:
    """Draw a target and a cart of up to MAX_CART_SIZE other items from each of `orders` that has several items.

    Every order has the same number of cases, and the draws depend on `orders` alone.
    """
    orders, rng = select_multi_item_orders(orders), np.random.default_rng(0)
    item_table = item_table or ItemTable(orders["item_id"].unique(maintain_order=True))
    interactions, lengths = list(iter_interactions(orders)), orders["session"].rle().struct.field("len").to_list()
    draw_count = min(MAX_DRAW_COUNT, ceil(SUFFICIENT_CASE_COUNT / max(1, len(lengths))))
    queries, target_ids, start = [], [], 0
    for length in lengths:
        for _ in range(draw_count):
            rows = start + rng.choice(length, min(length, 1 + MAX_CART_SIZE), replace=False)
            target, *cart = (interactions[row] for row in rows)
            queries.append(RecommendationQuery(cart, cart=[each.item_id for each in cart]))
            target_ids.append(target.item_id)
        start += length
    return RankingCases(
        item_table,
        queries,
        cluster_indices=np.arange(len(lengths)).repeat(draw_count),
        target_cases=np.arange(len(queries)),
        target_items=item_table.get_indices(target_ids),
        target_values=np.full(len(queries), nan),
        excluded_item_ids=[query.cart for query in queries],
    )
