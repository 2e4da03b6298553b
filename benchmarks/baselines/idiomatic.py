"""The baseline `idiomatic`: a Faust agent in the style of its documentation, with a table and ONNX calls per event."""

import asyncio
import sys

import faust
import numpy as np
import uvloop

from benchmarks.baselines.model import BaselineModel


async def main(brokers: str, prefix: str, store_url: str) -> None:
    model = BaselineModel(store_url)
    app = faust.App(f"{prefix}-faust", broker=f"kafka://{brokers}", topic_partitions=4, web_enabled=False)
    events = app.topic(f"{prefix}.events", key_type=str, key_serializer="raw")
    recommendations = app.topic(f"{prefix}.recommendations", key_serializer="raw")
    changelog = app.topic(f"{prefix}.sessions", key_serializer="json", value_serializer="raw", acks=False)
    states = app.Table("states", changelog_topic=changelog, value_type=bytes)

    @app.agent(events)
    async def recommend_items(stream: faust.Stream) -> None:
        async for event in stream:
            session_id = event["session_id"]
            state = np.frombuffer(states[session_id], np.float32) if session_id in states else model.initial_state
            queries, next_states = model.advance_states([event["item_id"]], state[None])
            states[session_id] = next_states.tobytes()
            [scores], [indices] = model.search_items(queries)
            lists = {"items": model.item_ids[indices].tolist(), "scores": scores.astype(float).round(4).tolist()}
            ids = {"session_id": session_id, "event_id": event["event_id"]}
            await recommendations.send(key=session_id, value=lists | ids)

    await app.start()
    print("Worker ready", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
