"""Selects the sessions that a feed trains on."""

from nextpick.data.chunked_frames import ChunkedFrame
from nextpick.data.orders import ORDER_REQUIREMENT, build_order_chunks, select_multi_item_orders
from nextpick.data.session_chunks import truncate_long_sessions
from nextpick.training.job import InsufficientDataError, TrainingJob


def select_training_sessions(job: TrainingJob, sessions: ChunkedFrame) -> ChunkedFrame:
    """Return `sessions` or, for a feed based on carts, their orders. Those of outlying length are truncated."""
    if job.feed.based_on == "cart":
        # This precedes the truncation, because purchases are at the end of a long session.
        sessions = build_order_chunks(sessions, job.settings.create_event_types())
        if not sessions.map_chunks(select_multi_item_orders).height:
            raise InsufficientDataError(f"{job.feed_name} needs {ORDER_REQUIREMENT}")
    return truncate_long_sessions(sessions)
