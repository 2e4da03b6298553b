"""One of our models beside another library's implementation of it, on ml-100k top-N.

CPU seconds are of one thread, and exclude imports and reading files. A peer's are one fit on all positive
interactions, with the hyperparameters and epoch count that it selected beforehand. Ours also include indexing the
events and the validation for early stopping. They exclude the ONNX export, which no peer has.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import faiss
import numpy as np
import polars as pl
import torch

from benchmarks.datasets import Dataset, create_temporary_directory
from benchmarks.model_scoring import POSITIVE_FROM_4, Values, load_movielens, serialize_estimate
from benchmarks.peers.protocol import INPUT_FILE, LIST_LENGTH, OUTPUT_FILE
from nextpick.evaluation.evaluator import Evaluator
from nextpick.evaluation.metric_set import MetricSet
from nextpick.records.metadata import SideFeatures
from nextpick.training.candidate import build_release
from nextpick.training.job import TrainingJob


class Peer(NamedTuple):
    model: str
    requirements: tuple[str, ...]  # the first is the library itself
    python: str = sys.executable


PEERS = {
    "implicit": Peer("als", ("implicit==0.7.3",)),
    "cornac": Peer("neumf", ("cornac==3.4.0", "torch==2.16.0")),
    # RecBole needs a version of Ray that has no build for a later Python.
    "recbole": Peer("cdae", ("recbole==1.2.1", "torch==2.16.0", "numpy<2", "pandas<3", "setuptools<80"), "3.11"),
}
PEER_VARIABLES = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1") | {
    "CUDA_VISIBLE_DEVICES": "",
    # A peer imports `protocol` as a top-level module, because the package `benchmarks` imports nextpick.
    "PYTHONPATH": str(Path(__file__).parent),
    "PYTHONWARNINGS": "ignore",
}


def compare_with_peer(dataset: Dataset, name: str) -> Values:
    peer, (split, _) = PEERS[name], load_movielens(dataset, "topn")
    evaluator = Evaluator("topn", split, SideFeatures(), POSITIVE_FROM_4, [5, LIST_LENGTH])
    peer_scores, peer_output = _run_peer(name, evaluator, dataset.cache_directory)
    scores, cpu_seconds = _run_nextpick(peer.model, evaluator)
    metrics = {
        metric: {
            "value": scores.metrics[metric].value,
            "peer_value": peer_scores.metrics[metric].value,
            "gain": serialize_estimate(scores.metrics[metric] - peer_scores.metrics[metric]),
        }
        for metric in ("precision@5", f"ndcg@{LIST_LENGTH}")
    }
    return {
        "model": peer.model,
        "peer": peer.requirements[0].replace("==", " "),
        "metrics": metrics,
        "cpu_seconds": cpu_seconds,
        "peer_cpu_seconds": peer_output["cpu_seconds"],
        "peer_hyperparameters": peer_output["hyperparameters"],
    }


def _run_nextpick(model: str, evaluator: Evaluator) -> tuple[MetricSet, float]:
    """Return the metrics, and the CPU seconds of training."""
    torch.set_num_threads(1)
    faiss.omp_set_num_threads(1)
    stage_times = {}

    def record_stage(description: str, fraction: float) -> None:
        stage_times[description] = time.process_time()

    settings = evaluator.settings
    job = TrainingJob(model, settings.get_feed(model), evaluator.side_features, settings, record_stage)
    for _ in range(2):  # the peer's timed fit is also warm, because it follows the grid search
        start_time = time.process_time()
        release = build_release(job, evaluator.split.train)
    return evaluator.score_release(evaluator.load_release(release)), stage_times[f"{model}: exporting"] - start_time


def _run_peer(name: str, evaluator: Evaluator, cache_directory: Path) -> tuple[MetricSet, Values]:
    """Return the metrics, and the output of `protocol.run_protocol`."""
    positives = evaluator.split.train.filter(pl.col("rating") >= evaluator.settings.positive_from)
    (user_ids, users), (item_ids, items) = (
        np.unique(positives[column].to_numpy(), return_inverse=True) for column in ("user_id", "item_id")
    )
    command = _ensure_virtual_environment(name, cache_directory), "-m", f"{name}_{PEERS[name].model}"
    with create_temporary_directory() as directory:
        np.savez(directory / INPUT_FILE, users=users, items=items)
        subprocess.run(command, check=True, cwd=directory, env=os.environ | PEER_VARIABLES, stdout=sys.stderr)
        output = json.loads((directory / OUTPUT_FILE).read_text())
    # A user with no positive interaction gets the most popular items, as in nextpick.
    user_lists = dict(zip(user_ids, output["lists"], strict=True))
    popular_items = np.argsort(-np.bincount(items))[:LIST_LENGTH]
    lists = [user_lists.get(query.user_id, popular_items) for query in evaluator.cases.queries]
    return evaluator.score_lists(evaluator.cases.item_table.get_indices(item_ids)[lists]), output


def _ensure_virtual_environment(name: str, cache_directory: Path) -> Path:
    """Install the peer `name`, and return its Python interpreter."""
    uv, directory = (sys.executable, "-m", "uv"), cache_directory / f"peer-{name}"
    if not directory.exists():
        subprocess.run([*uv, "venv", "--quiet", "--python", PEERS[name].python, directory], check=True)
    subprocess.run([*uv, "pip", "install", "--quiet", "--python", directory, *PEERS[name].requirements], check=True)
    return directory / "bin" / "python"
