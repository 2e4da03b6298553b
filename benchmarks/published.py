"""Figures that nextpick is compared with, and that no benchmark here measures."""

# Recall@20 and MRR@20.
NEXT_ITEM = {
    "diginetica": {"Official GRU4Rec": (0.543, 0.182), "SR-GNN": (0.507, 0.176), "Best published": (0.559, 0.197)},
    "yoochoose-1-64": {"Official GRU4Rec": (0.696, 0.304), "SR-GNN": (0.706, 0.309), "Best published": (0.726, 0.326)},
    "retailrocket": {"Official GRU4Rec": (0.591, 0.283), "SR-GNN": (0.503, 0.266), "Best published": (0.578, 0.308)},
}

# Recall@10 and NDCG@10 of the best published models.
LEAVE_ONE_OUT = {
    "ml-1m": {"LRURec": (0.326, 0.193), "HSTU-large": (0.329, 0.189)},
    "amazon-beauty": {"PCTM": (0.0998, 0.0635)},
}
