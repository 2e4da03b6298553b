"""Removes per-user rows from the files of a release. User indices never change, so graphs stay valid."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import msgspec
import numpy as np
import onnx

from nextpick.config.model_specs import MODEL_SPECS
from nextpick.errors import ModelContractError
from nextpick.features.vocabulary import Vocabulary
from nextpick.releases import artifacts
from nextpick.releases.artifacts import USER_HISTORIES, VOCABULARY, WEIGHTS, ArtifactBundle
from nextpick.releases.manifest import Manifest
from nextpick.storage.object_store import CorruptDataError
from nextpick.training.weight_files import decode_weights, encode_weights
from nextpick.utils.arrays import Mask


class _UserEmbeddingTable(NamedTuple):
    path: str  # of a graph or of a weights file
    name: str  # of the initializer or the array in that file


def list_user_files(manifest: Manifest) -> list[str]:
    """Return the paths of all files of the release that can hold per-user rows."""
    history_paths = [path for path in manifest.checksums if path.startswith(f"{USER_HISTORIES}/")]
    return [VOCABULARY, *history_paths, *(table.path for table in _iter_user_tables(manifest))]


def check_user_table(model_name: str, graph: bytes, table_name: str, row_count: int) -> None:
    """Raise `ModelContractError` unless erasure will find the table `table_name` in a plug-in's `graph`."""
    initializers = onnx.load_from_string(graph).graph.initializer
    if table_name not in (names := [each.name for each in initializers if each.dims[:1] == [row_count]]):
        raise ModelContractError(
            f"The model {model_name} has user_table_name = {table_name!r}; expected the name of a table of "
            f"{row_count} rows that encode_queries reads: {', '.join(names) or 'there is none'}."
        )


def reads_user_rows(manifest: Manifest, files: ArtifactBundle) -> bool:
    """Return whether serving the release looks users up: for their history, or as an input of a step graph."""
    has_user_input = any(table.path.endswith(artifacts.STEP_GRAPH) for table in _iter_user_tables(manifest))
    return has_user_input or bool(files.get_directory(USER_HISTORIES))


def remove_users(manifest: Manifest, files: ArtifactBundle, user_indices: Collection[int]) -> None:
    """Remove from `files` the pseudonyms, rows and incoming friend links of the users at `user_indices`, from 1."""
    vocabulary = msgspec.json.decode(files[VOCABULARY], type=Vocabulary)
    is_removed = np.zeros(len(vocabulary.users) + 1, bool)
    is_removed[list(user_indices)] = True
    # No pseudonym is negative, so a placeholder matches no user.
    users = [-index if is_removed[index] else user for index, user in enumerate(vocabulary.users, 1)]
    files[VOCABULARY] = msgspec.json.encode(msgspec.structs.replace(vocabulary, users=users))
    if histories := files.get_directory(USER_HISTORIES):
        files.add_directory(USER_HISTORIES, _remove_history_rows(histories, is_removed))
    for path, table_name in _iter_user_tables(manifest):
        if path.endswith(WEIGHTS):
            weights = decode_weights(files[path])
            weights[table_name][is_removed] = 0
            files[path] = encode_weights(weights)
        else:
            files[path] = _clear_graph_rows(files[path], table_name, is_removed)


def remove_all_users(manifest: Manifest, files: ArtifactBundle) -> None:
    """Remove every user from `files`. The release then treats every user as unknown."""
    vocabulary = msgspec.json.decode(files[VOCABULARY], type=Vocabulary)
    if not vocabulary.users:
        return
    files[VOCABULARY] = msgspec.json.encode(msgspec.structs.replace(vocabulary, users=[]))
    for name in files.get_directory(USER_HISTORIES):
        del files[f"{USER_HISTORIES}/{name}"]
    for path, table_name in _iter_user_tables(manifest):
        if path.endswith(WEIGHTS):
            # A warm start requires one row for each user of the vocabulary, after the row of the unknown user.
            weights = decode_weights(files[path])
            files[path] = encode_weights(weights | {table_name: weights[table_name][:1]})
        else:
            files[path] = _clear_graph_rows(files[path], table_name, np.arange(len(vocabulary.users) + 1) > 0)


def _iter_user_tables(manifest: Manifest) -> Iterator[_UserEmbeddingTable]:
    for component in manifest.components:
        for spec in map(MODEL_SPECS.get, component.models):
            if spec and spec.user_embeddings:
                for file_name in (artifacts.STEP_GRAPH, WEIGHTS) if spec.is_sequential else (artifacts.QUERY_GRAPH,):
                    yield _UserEmbeddingTable(f"{component.directory}/{file_name}", spec.user_embeddings)
        if component.user_embeddings:
            yield _UserEmbeddingTable(f"{component.directory}/{artifacts.QUERY_GRAPH}", component.user_embeddings)


def _remove_history_rows(histories: ArtifactBundle, is_removed: Mask) -> ArtifactBundle:
    entry_counts, result = np.diff(histories.read_array("starts.npy")), ArtifactBundle()
    result.write_array("starts.npy", np.concatenate([[0], np.cumsum(entry_counts * ~is_removed)]))
    for name in "items.npy", "values.npy":
        result.write_array(name, histories.read_array(name)[np.repeat(~is_removed, entry_counts)])
    result.write_array("attributes.npy", histories.read_array("attributes.npy") * ~is_removed[:, None])
    friends = histories.read_array("friends.npy")
    result.write_array("friends.npy", friends * ~(is_removed[:, None] | is_removed[friends]))
    return result


def _clear_graph_rows(graph: bytes, table_name: str, is_removed: Mask) -> bytes:
    model = onnx.load_from_string(graph)
    for initializer in model.graph.initializer:
        if initializer.name == table_name:
            table = onnx.numpy_helper.to_array(initializer).copy()
            table[is_removed] = 0
            initializer.CopyFrom(onnx.numpy_helper.from_array(table, table_name))
            return model.SerializeToString()
    raise CorruptDataError(f"The graph has no initializer {table_name}, so its user embeddings cannot be removed.")
