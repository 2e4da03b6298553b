"""The ONNX graphs for brute-force search over item embeddings. Serving binds their inputs and outputs by name."""

import numpy as np
import onnx
import onnx.parser

from nextpick.export.tracing import OPSET
from nextpick.serving.retrieval.brute_force import BLOCK_SIZE, INT7_MAX
from nextpick.serving.retrieval.fixed_point import ItemEmbeddings, to_float32
from nextpick.utils.arrays import split_into_chunks

ITEM_BATCH_SIZE = 10_000  # embeddings that are converted to fp32 together
_HEADER = f'<ir_version: 10, opset_import: ["": {OPSET}]>'


def build_float_search_graph() -> bytes:
    """Build a top-k search in fp32.

    TopK is slow over long rows, so it has two stages: the best k items are in the k blocks with the highest maxima.
    Item i is in block i mod the block count. `table` and `penalties` are inputs, so that it can search a subset.
    """
    text = f"""search (float[batch, width] queries, float[items, width] table, float[items] penalties,
        int64[1] blocks, int64[1] count) => (int64[batch, k] best)
        <int64[1] axis_1 = {{1}}, int64[3] block_shape = {{0, {BLOCK_SIZE}, -1}}, int64[2] flat_shape = {{0, -1}},
         int64[{BLOCK_SIZE}, 1] positions = {{{", ".join(map(str, range(BLOCK_SIZE)))}}}, float epsilon = {{1e-30}}> {{
        {_format_normalization("queries")}
        scores = Gemm <transB = 1> (normalized, table, penalties)
        block_scores = Reshape (scores, block_shape)
        maxima = ReduceMax <keepdims = 0> (block_scores, axis_1)
        best_maxima, best_blocks = TopK (maxima, blocks)
        stride = Shape <start = 1> (maxima)
        offsets = Mul (positions, stride)
        block_starts = Unsqueeze (best_blocks, axis_1)
        block_items = Add (block_starts, offsets)
        candidates = Reshape (block_items, flat_shape)
        candidate_scores = GatherElements <axis = 1> (scores, candidates)
        best_scores, best_columns = TopK (candidate_scores, count)
        best = GatherElements <axis = 1> (candidates, best_columns)
    }}"""
    return onnx.parser.parse_model(_HEADER + text).SerializeToString()


def build_int8_search_graph(item_embeddings: ItemEmbeddings) -> bytes:
    """Build a graph that contains the quantized `item_embeddings`, and returns the quantized score of every item."""
    scales = to_float32(np.maximum(item_embeddings.max(axis=0), -item_embeddings.min(axis=0))).clip(1e-6)
    quantized = np.empty(item_embeddings.shape[::-1], np.int8)
    for rows in split_into_chunks(len(item_embeddings), ITEM_BATCH_SIZE):
        quantized[:, rows] = np.rint(to_float32(item_embeddings[rows]) * (INT7_MAX / scales)).T
    text = f"""search (float[batch, {len(quantized)}] queries) => (int32[batch, items] scores)
        <int64[1] axis_1 = {{1}}, uint8 zero_point = {{128}}, float step = {{{1 / 127}}}, float epsilon = {{1e-30}}> {{
        scaled = Mul (queries, scales)
        {_format_normalization("scaled")}
        rounded = QuantizeLinear (normalized, step, zero_point)
        scores = MatMulInteger (rounded, table, zero_point)
    }}"""
    model = onnx.parser.parse_model(_HEADER + text)
    for name, values in ("scales", scales), ("table", quantized):
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model.SerializeToString()


def build_bound_graph() -> bytes:
    """Build the product for upper bounds. Items are an input, so that one chunk of them can serve many queries."""
    text = """bound (uint8[chunk, width] items, int8[width, batch] queries) => (int32[chunk, batch] bounds) {
        bounds = MatMulInteger (items, queries)
    }"""
    return onnx.parser.parse_model(_HEADER + text).SerializeToString()


def _format_normalization(input_name: str) -> str:
    """Return nodes that set `normalized` to each row of `input_name` divided by its largest magnitude.

    That uses the full range of a low-precision type, and changes no ranking.
    """
    return f"""magnitudes = Abs ({input_name})
        max_magnitude = ReduceMax (magnitudes, axis_1)
        divisor = Max (max_magnitude, epsilon)
        normalized = Div ({input_name}, divisor)"""
