"""The ONNX graphs of serving on a device. They are built at load, so they serve the releases of any version."""

import numpy as np
import onnx
import onnx.parser

from nextpick.features.sequence import ITEM_COLUMN
from nextpick.serving.retrieval.fixed_point import FIXED_POINT_SCALE

BLOCK_SIZE = 32  # scores under one maximum, at each of the two levels of the top-k
# Scores of scaled queries and items are at most their width in magnitude, and so are far above this. It fits fp16.
INELIGIBLE_SCORE = -30_000
_HEADER = '<ir_version: 10, opset_import: ["": 20]>'
_TYPE_NAMES = {np.dtype(np.float16): "float16", np.dtype(np.float32): "float", np.dtype(np.int16): "int16"}


def build_search_graph(search_dtype: np.dtype, embedding_dtype: np.dtype) -> bytes:
    """Build an exact top-k: `search_table` finds candidates, and `item_embeddings` scores them in fp32.

    The queries are the `query_rows` of `queries`. Each has its own `adjusted_items`, which are always candidates, and
    whose scores are raised by `adjustments`. The search skips `masked_items`, which must include them.

    TopK is slow over long rows, so it runs on block maxima: the best k scores are in the k blocks with the highest
    maxima. Score i is in block i mod the block count, which makes every read contiguous.
    """
    score_type, score_code = _TYPE_NAMES[search_dtype], onnx.helper.np_dtype_to_tensor_dtype(search_dtype)
    text = f"""search (
        float[rows, query_width] queries, int64[batch] query_rows, int64[1] width, int64[4] query_padding,
        {score_type}[padded_width, padded_items] search_table,
        {_TYPE_NAMES[embedding_dtype]}[items, dim] item_embeddings,
        int32[batch, masked] masked_items, int64[batch, 1, 2] row_cells,
        int64[batch, adjusted] adjusted_items, float[batch, adjusted] adjustments,
        int64[{BLOCK_SIZE}, 1] blocks_offsets, int64[{BLOCK_SIZE}, 1] items_offsets,
        int64[1] groups_count, int64[1] blocks_count, int64[1] items_count, int64[1] count
    ) => (int64[batch, k] best_items, float[batch, k] best_scores) <
        int64[1] start = {{0}}, int64[1] axis_1 = {{1}}, int64[1] axis_2 = {{2}}, int64[2] item_cell = {{0, 1}},
        int64[4] block_shape = {{0, 1, {BLOCK_SIZE}, -1}}, int64[2] flat_shape = {{0, -1}}, int64 no_item = {{0}},
        float epsilon = {{1e-30}}, float zero = {{0}}, float no_score = {{-inf}},
        float ineligible = {{{INELIGIBLE_SCORE}}}, float threshold = {{{INELIGIBLE_SCORE // 2}}}, float one = {{1}},
        # With equal declared shapes, ScatterND updates the scores in place.
        {score_type}[batch, padded_items] unmasked_scores, {score_type}[batch, padded_items] items_scores
    > {{
        batch_queries = Gather (queries, query_rows)
        directions = Slice (batch_queries, start, width, axis_1)
        magnitudes = Abs (directions)
        max_magnitudes = ReduceMax (magnitudes, axis_1)
        divisors = Max (max_magnitudes, epsilon)
        scaled = Div (directions, divisors)
        padded = Pad (scaled, query_padding, one)
        rounded = Cast <to = {score_code}> (padded)
        unmasked_scores = MatMul (rounded, search_table)

        masked_indices = Cast <to = {onnx.TensorProto.INT64}> (masked_items)
        masked_column = Unsqueeze (masked_indices, axis_2)
        item_cells = Mul (masked_column, item_cell)
        masked_cells = Add (item_cells, row_cells)
        masked_shape = Shape (masked_items)
        masked_score = Cast <to = {score_code}> (ineligible)
        masked_scores = Expand (masked_score, masked_shape)
        items_scores = ScatterND (unmasked_scores, masked_cells, masked_scores)

        {_format_block_maxima("items", "blocks")}
        {_format_block_maxima("blocks", "groups")}
        top_groups_scores, top_groups = TopK (groups_scores, groups_count)
        {_format_block_expansion("groups", "blocks")}
        {_format_block_expansion("blocks", "items")}

        approximate_scores = Cast <to = {onnx.TensorProto.FLOAT}> (top_items_scores)
        is_eligible = Greater (approximate_scores, threshold)
        eligible_items = Where (is_eligible, top_items, no_item)
        eligible_offsets = Where (is_eligible, zero, no_score)
        candidates = Concat <axis = 1> (eligible_items, adjusted_items)
        offsets = Concat <axis = 1> (eligible_offsets, adjustments)
        {_format_embedding_lookup("candidates", "candidate_embeddings", embedding_dtype)}
        direction_columns = Unsqueeze (directions, axis_2)
        product_columns = MatMul (candidate_embeddings, direction_columns)
        products = Squeeze (product_columns, axis_2)
        exact_scores = Add (products, offsets)
        best_scores, best_columns = TopK (exact_scores, count)
        best_items = GatherElements <axis = 1> (candidates, best_columns)
    }}"""
    return onnx.parser.parse_model(_HEADER + text).SerializeToString()


def build_penalty_graph(search_dtype: np.dtype) -> bytes:
    """Build the graph that converts a mask of eligible items to the last row of a search table."""
    text = f"""penalize (bool[items] eligible) => ({_TYPE_NAMES[search_dtype]}[items] penalties)
        <float zero = {{0}}, float ineligible = {{{INELIGIBLE_SCORE}}}> {{
        values = Where (eligible, zero, ineligible)
        penalties = Cast <to = {onnx.helper.np_dtype_to_tensor_dtype(search_dtype)}> (values)
    }}"""
    return onnx.parser.parse_model(_HEADER + text).SerializeToString()


def add_embedding_lookup(step_graph: bytes, embedding_dtype: np.dtype) -> bytes:
    """Return a release's `step_graph` with the input `item_embeddings`, the whole table, in place of `items`."""
    model = onnx.load_from_string(step_graph)
    table_type = _TYPE_NAMES[embedding_dtype]
    lookup = onnx.parser.parse_graph(f"""lookup ({table_type}[item_count, dim] item_embeddings) => () {{
        item_column = Constant <value_int = {ITEM_COLUMN}> ()
        item_indices = Gather <axis = 1> (inputs, item_column)
        {_format_embedding_lookup("item_indices", "items", embedding_dtype)}
    }}""")
    graph = model.graph
    [items] = (each for each in graph.input if each.name == "items")
    graph.value_info.append(items)
    items.CopyFrom(lookup.input[0])
    for index, node in enumerate(lookup.node):
        graph.node.insert(index, node)
    return model.SerializeToString()


def _format_embedding_lookup(indices: str, output: str, embedding_dtype: np.dtype) -> str:
    """Return nodes that set `output` to the rows of `item_embeddings` at `indices`, in fp32."""
    if embedding_dtype == np.float32:
        return f"{output} = Gather (item_embeddings, {indices})"
    return f"""fixed_point_rows = Gather (item_embeddings, {indices})
        unscaled_rows = Cast <to = {onnx.TensorProto.FLOAT}> (fixed_point_rows)
        fixed_point_scale = Constant <value_float = {float(FIXED_POINT_SCALE)}> ()
        {output} = Mul (unscaled_rows, fixed_point_scale)"""


def _format_block_maxima(level: str, parent: str) -> str:
    """Return nodes that set the scores of `parent` to the block maxima of those of `level`."""
    return f"""{level}_by_block = Reshape ({level}_scores, block_shape)
        {level}_maxima = MaxPool <kernel_shape = [{BLOCK_SIZE}, 1]> ({level}_by_block)
        {parent}_scores = Reshape ({level}_maxima, flat_shape)"""


def _format_block_expansion(parent: str, level: str) -> str:
    """Return nodes that select the best of `level` among the members of the best of `parent`."""
    return f"""{level}_starts = Unsqueeze (top_{parent}, axis_1)
        {level}_grid = Add ({level}_starts, {level}_offsets)
        {level}_members = Reshape ({level}_grid, flat_shape)
        {level}_member_scores = GatherElements <axis = 1> ({level}_scores, {level}_members)
        top_{level}_scores, {level}_columns = TopK ({level}_member_scores, {level}_count)
        top_{level} = GatherElements <axis = 1> ({level}_members, {level}_columns)"""
