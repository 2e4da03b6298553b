"""Assigns partitions to workers. State follows the changelog's partitions, whatever the events topic's count."""

import json
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from aiokafka.cluster import ClusterMetadata

from nextpick.streams.faust.faust_compat import BaseAssignor
from nextpick.streams.faust.feed_agreement import FeedSet, log_feed_mismatch, select_feed_set
from nextpick.streams.kafka.topics import Topics


def create_assignor_class(
    topics: Topics, partition_count: int, feed_set: FeedSet, report_feed_mismatch: Callable[[bool], None]
) -> type[BaseAssignor]:
    """Return an assignor that pairs partition n of the events topic with state partition n mod `partition_count`.

    Faust co-partitions topics only if their partition counts are equal, so it is given equal counts.
    Members exchange `feed_set` as extra fields of Faust's JSON metadata, which Faust ignores.
    """

    def replace_event_partitions(assignment: Any, event_partitions: list[int]) -> Any:
        partitions = dict(assignment.assignment) | {topics.events: event_partitions}
        return type(assignment)(assignment.version, sorted(partitions.items()), assignment.user_data)

    class Assignor(BaseAssignor):
        def metadata(self, subscribed_topics: set[str]) -> Any:
            metadata = super().metadata(subscribed_topics)
            fields = json.loads(metadata.user_data) | {"feed_set": feed_set}
            return type(metadata)(metadata.version, metadata.subscription, json.dumps(fields).encode())

        def assign(self, cluster: ClusterMetadata, members: Any) -> dict[str, Any]:
            member_fields = {member: json.loads(metadata.user_data) for member, metadata in members.items()}
            # A member of version 0.1.0 declares no feeds, and always gets partitions.
            feed_sets = {
                member: tuple(fields["feed_set"]) for member, fields in member_fields.items() if "feed_set" in fields
            }
            active_feed_set = select_feed_set(feed_sets)
            standby_members = {member for member in feed_sets if feed_sets[member] != active_feed_set}
            assignments = self._assign_partitions(cluster, {m: members[m] for m in members if m not in standby_members})
            if not standby_members:
                return assignments
            template = next(iter(assignments.values()))
            for member in standby_members:
                assignments[member] = self._make_empty_assignment(template, member_fields[member]["url"])
            return {
                member: self.update_user_data(assignment, active_feed_set=active_feed_set)
                for member, assignment in assignments.items()
            }

        def on_assignment(self, assignment: Any) -> None:
            super().on_assignment(replace_event_partitions(assignment, dict(assignment.assignment)[topics.sessions]))
            active_feed_set = self.read_user_data(assignment).get("active_feed_set")
            report_feed_mismatch(active_feed_set is not None)
            if active_feed_set is not None:
                log_feed_mismatch(feed_set, tuple(active_feed_set))

        def _assign_partitions(self, cluster: ClusterMetadata, members: Any) -> dict[str, Any]:
            uniform_cluster = SimpleNamespace(partitions_for_topic=lambda topic: range(partition_count))
            event_partitions = sorted(cluster.partitions_for_topic(topics.events) or ())
            assignments = {}
            for member, assignment in super().assign(uniform_cluster, members).items():
                state_partitions = dict(assignment.assignment)[topics.sessions]
                paired = [index for index in event_partitions if index % partition_count in state_partitions]
                assignments[member] = replace_event_partitions(assignment, paired)
            return assignments

        def _make_empty_assignment(self, template: Any, url: str) -> Any:
            """Return an assignment of no partitions for the member at `url`, with the owners listed in `template`."""
            no_partitions: dict[str, list[int]] = {topic: [] for topic, _ in template.assignment}
            assignment = type(template)(template.version, sorted(no_partitions.items()), template.user_data)
            return self.update_user_data(
                assignment, url=url, assignment={"actives": no_partitions, "standbys": no_partitions}
            )

    return Assignor
