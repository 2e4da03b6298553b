"""The baselines' model: the step graph and fp32 item embeddings of a `gru` release, in ONNX Runtime on one thread."""

import msgspec
import numpy as np
import onnx
import onnx.parser
import onnx.utils
import onnxruntime

from nextpick.features.sequence import EVENT_TYPE_COLUMN, ITEM_COLUMN, get_input_width
from nextpick.features.vocabulary import Vocabulary
from nextpick.releases import artifacts
from nextpick.releases.rollouts import RolloutLog
from nextpick.serving.retrieval.fixed_point import to_float32
from nextpick.storage.object_store import ObjectStore

LIST_LENGTH = 20


class BaselineModel:
    def __init__(self, store_url: str) -> None:
        store = ObjectStore(store_url)
        release = artifacts.load_release(store, "next", RolloutLog(store, "next").read_state().live)
        vocabulary = msgspec.json.decode(release.files[artifacts.VOCABULARY], type=Vocabulary)
        self.item_indices = {item_id: index for index, item_id in enumerate(vocabulary.items, 1)}
        self.item_ids = np.array(["", *vocabulary.items], object)
        files = release.files.get_directory(release.manifest.components[0].name)
        self.item_embeddings = to_float32(files.read_array(artifacts.ITEM_EMBEDDINGS))
        self._input_width = get_input_width(vocabulary)
        # The subgraph of the network alone, without nextpick's table of hidden states.
        extractor = onnx.utils.Extractor(
            onnx.shape_inference.infer_shapes(onnx.load_from_string(files[artifacts.STEP_GRAPH]))
        )
        self._step = _open_session(extractor.extract_model(["items", "inputs", "state"], ["queries", "next_state"]))
        [state_input] = [each for each in self._step.get_inputs() if each.name == "state"]
        self.initial_state = np.zeros(state_input.shape[1], np.float32)
        # The embeddings are a constant of the graph, so that ONNX Runtime prepacks them once.
        search = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 20]>
            search (float[batch, width] queries) => (float[batch, k] scores, int64[batch, k] indices)
            <int64[1] count = {{{LIST_LENGTH}}}> {{
                all_scores = MatMul (queries, embeddings)
                scores, indices = TopK (all_scores, count)
            }}""")
        search.graph.initializer.append(onnx.numpy_helper.from_array(self.item_embeddings.T.copy(), "embeddings"))
        self._search = _open_session(search)

    def advance_states(self, item_ids: list[str], states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the query embeddings and the next hidden states, after one view of each of `item_ids`."""
        indices = [self.item_indices.get(item_id, 0) for item_id in item_ids]
        inputs = np.zeros((len(indices), self._input_width), np.int64)
        inputs[:, ITEM_COLUMN], inputs[:, EVENT_TYPE_COLUMN] = indices, 1
        feeds = {"items": self.item_embeddings[indices], "inputs": inputs, "state": states}
        queries, next_states = self._step.run(None, feeds)
        return queries[:, : self.item_embeddings.shape[1]], next_states  # without the repeat biases

    def search_items(self, queries: np.ndarray) -> list[np.ndarray]:
        """Return the scores and the indices of the best items, each [batch, LIST_LENGTH]."""
        return self._search.run(None, {"queries": queries})


def _open_session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
