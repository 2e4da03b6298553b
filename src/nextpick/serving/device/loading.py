"""Loads a component's item embeddings into device memory, for its retriever and its encoder to share."""

from collections.abc import Callable
from functools import partial

from nextpick.releases import artifacts
from nextpick.releases.artifacts import ArtifactBundle
from nextpick.serving.device.graphs import add_embedding_lookup
from nextpick.serving.device.retriever import DeviceRetriever
from nextpick.serving.device.step_runner import DeviceStepRunner
from nextpick.serving.runtime import Backend


def load_on_device(
    files: ArtifactBundle, half: bool, backend: Backend
) -> tuple[DeviceRetriever, Callable[[], DeviceStepRunner] | None]:
    """Return the retriever and, for a recurrent model, a factory of step runners. `half` searches in fp16."""
    retriever = DeviceRetriever(files, half, backend)
    if artifacts.STEP_GRAPH not in files:
        return retriever, None
    graph = add_embedding_lookup(files[artifacts.STEP_GRAPH], retriever.item_embeddings.dtype)
    return retriever, partial(DeviceStepRunner, backend.open_session(graph), backend, retriever)
