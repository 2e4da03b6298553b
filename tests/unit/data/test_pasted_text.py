import pytest

from nextpick.config.event_types import canonicalize_event_type
from nextpick.data.metadata_files import read_metadata
from nextpick.errors import NextpickError
from nextpick.serving.catalogue.attributes import AttributeTable


@pytest.mark.parametrize(
    "content",
    [
        "```csv\nitem_id,title\n1,Mug\n```\n",
        "The items:\n\n~~~~\ntitle,item_id\nMug,1\n~~~~\n\n",
        "item_id,title\n1,Mug\n```",
        "| item_id | title |\n|:---|---:|\n| 1 | Mug |\n",
        " item_id | title\n---------+-------\n 1 | Mug\n",
    ],
)
def test_markup_is_not_an_item(make_event_file, content):
    assert list(read_metadata(make_event_file(content), "item")) == [{"item_id": "1", "title": "Mug"}]


def test_text_after_closing_fence_is_refused(make_event_file):
    with pytest.raises(NextpickError, match="line 5: the row follows a Markdown code fence"):
        list(read_metadata(make_event_file("```\nitem_id,title\n1,Mug\n```\nThat is all, thanks\n"), "item"))


def test_fence_in_cell_is_data(make_event_file):
    items = read_metadata(make_event_file('item_id,text\n1,"a\n```\nb"\n2,```\n'), "item")
    assert [item["text"] for item in items] == ["a\n```\nb", "```"]


def test_decomposed_accent_matches_rule():
    table = AttributeTable([{"brand": "Mu\u0308ller"}, {"brand": "Muller"}])
    assert table.compute_eligible_mask([{"brand": "M\u00fcller"}]).tolist() == [True, False]


def test_full_width_event_type_has_its_canonical_name():
    assert canonicalize_event_type("".join(chr(ord(letter) + 0xFEE0) for letter in "purchase")) == "purchase"
