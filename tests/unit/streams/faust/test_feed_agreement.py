from nextpick.streams.faust.feed_agreement import select_feed_set


def test_most_common_feed_set_is_selected():
    assert select_feed_set({"a": ("next",), "b": ("next",), "c": ("for_you", "next")}) == ("next",)
