from hypothesis import given
from hypothesis import strategies as st

from nextpick.streams.kafka.topics import compute_partition
from nextpick.streams.worker.partitioning import compute_partitions


@given(st.lists(st.text()), st.integers(1, 1000))
def test_partitions_equal_those_of_aiokafka(keys, partition_count):
    expected = [compute_partition(key, partition_count) for key in keys]
    assert compute_partitions([key.encode() for key in keys], partition_count) == expected
