"""The baseline `tuned`: confluent-kafka, batches, hidden states in a dict, and fp32 MatMul and TopK.

With the fourth argument `indexed`, it searches a faiss index instead. Neither keeps its state through a crash.
"""

import gc
import sys

import confluent_kafka as kafka
import faiss
import msgspec
import numpy as np

from benchmarks.baselines.model import LIST_LENGTH, BaselineModel

FETCH_SIZE = 2000
SEARCH_BATCH_SIZE = 128


class Event(msgspec.Struct, gc=False):
    session_id: str
    item_id: str
    event_id: str | None = None


class Recommendation(msgspec.Struct, gc=False):
    session_id: str
    event_id: str | None
    items: list[str]
    scores: list[float]


def main(brokers: str, prefix: str, store_url: str, variant: str = "tuned") -> None:
    model = BaselineModel(store_url)
    faiss.omp_set_num_threads(1)
    if variant == "indexed":
        index = faiss.index_factory(model.item_embeddings.shape[1], "IVF512,SQ8", faiss.METRIC_INNER_PRODUCT)
        index.train(model.item_embeddings)
        index.add(model.item_embeddings)
        index.nprobe = 10

    def search_items(queries: np.ndarray) -> list[np.ndarray]:
        if variant == "indexed":
            return index.search(queries, LIST_LENGTH)
        starts = range(0, len(queries), SEARCH_BATCH_SIZE)
        chunks = [model.search_items(queries[start : start + SEARCH_BATCH_SIZE]) for start in starts]
        return [np.concatenate(column) for column in zip(*chunks, strict=True)]

    connection = {"bootstrap.servers": brokers}
    consumer_config = {"group.id": prefix, "auto.offset.reset": "earliest", "fetch.queue.backoff.ms": 10}
    consumer = kafka.Consumer(connection | consumer_config)
    consumer.subscribe([f"{prefix}.events"])
    producer = kafka.Producer(connection | {"linger.ms": 5, "enable.idempotence": True})
    decode, encode, topic = msgspec.json.Decoder(Event).decode, msgspec.json.encode, f"{prefix}.recommendations"
    states: dict[str, np.ndarray] = {}
    gc.freeze()
    print("Worker ready", flush=True)
    while True:
        # Step batch n holds the nth event of each session in the fetch.
        step_batches: list[list[Event]] = []
        last_steps: dict[str, int] = {}
        for message in consumer.consume(FETCH_SIZE, 0.005):
            event = decode(message.value())
            step = last_steps[event.session_id] = last_steps.get(event.session_id, -1) + 1
            if step == len(step_batches):
                step_batches.append([])
            step_batches[step].append(event)
        queries = []
        for batch in step_batches:
            previous_states = np.array([states.get(event.session_id, model.initial_state) for event in batch])
            batch_queries, next_states = model.advance_states([event.item_id for event in batch], previous_states)
            states.update(zip([event.session_id for event in batch], next_states, strict=True))
            queries.append(batch_queries)
        if queries:
            scores, indices = search_items(np.concatenate(queries))
            events = [event for batch in step_batches for event in batch]
            lists = model.item_ids[indices].tolist(), scores.astype(float).round(4).tolist()
            for event, item_ids, item_scores in zip(events, *lists, strict=True):
                value = encode(Recommendation(event.session_id, event.event_id, item_ids, item_scores))
                producer.produce(topic, value, event.session_id)
        producer.poll(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
