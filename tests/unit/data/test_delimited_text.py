import csv
import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nextpick.errors import NextpickError


def read_titles(make_event_file, content):
    """Return the `title` column, read as item ids."""
    return make_event_file(content, {"item_id": "title"}).read_events()["item_id"].to_list()


@pytest.mark.parametrize("separator", ["\t", ",", ";", "::"])
@pytest.mark.parametrize(
    "titles",
    [
        ["Intro", 'Harbour (12" mix)', "Low tide", "Intro", 'Night bus (7" edit)', "Outro"],
        ['"Heroes', "Intro", "Outro"],
        ['"Heroes', "Intro", 'Single 7"', "Outro"],
        ['"Heroes" live', "Intro"],
    ],
)
def test_stray_quotes_are_data(make_event_file, titles, separator):
    content = "".join(f"{session}{separator}{title}\n" for session, title in [("user_id", "title"), *enumerate(titles)])
    assert read_titles(make_event_file, content) == titles


def test_stray_quotes_mix_with_quoted_cells(make_event_file):
    content = 'user_id,title\nu,12" mix\nu,"a, ""b"""\n"u","7" edit, live"\nu,"one\ntwo, three"\nu, "x, y"\n'
    assert read_titles(make_event_file, content) == ['12" mix', 'a, "b"', '7" edit, live', "one\ntwo, three", "x, y"]


def test_stray_quote_is_found_in_a_later_block(make_event_file):
    content = "user_id,title\n" + "u,plain title\n" * 40_000 + 'u,12" a\nu,b\nu,7" c\n'
    assert read_titles(make_event_file, content)[40_000:] == ['12" a', "b", '7" c']


def test_line_number_counts_multi_line_cells(make_event_file):
    with pytest.raises(NextpickError, match="line 4: cannot read rating"):
        make_event_file('user_id,item_id,note,rating\nu,i,"a\nb",1\nu,i,c,x\n').read_events()


def test_extra_cell_error_names_line(make_event_file):
    with pytest.raises(NextpickError, match="line 3 has 3 cells; expected 2"):
        make_event_file("user_id,item_id\nu,i\nu,a,b\n").read_events()


@pytest.mark.parametrize("separator", ["::", " ", "   ", "\x01"])
def test_separator_is_detected_without_header(make_event_file, separator):
    content = "7,20,4,1790000000\n7,21,2,1790000060\n".replace(",", separator)
    events = make_event_file(content, columns=["user_id", "item_id", "rating", "timestamp"]).read_events()
    assert events["user_id", "item_id", "rating"].rows() == [("7", "20", 4), ("7", "21", 2)]


def test_separator_option_overrides_detection(make_event_file):
    assert make_event_file("user_id¦item_id\nu¦a,b\n", separator="¦").read_events()["item_id"].to_list() == ["a,b"]


def test_header_is_not_an_event_with_columns_option(make_event_file):
    assert make_event_file("user,item_id\nu,a\n", columns=["user_id", "item_id"]).read_events().height == 1


def test_rows_without_read_values_are_counted(make_event_file, caplog):
    content = "user_id,item_id,note\nu,a,\n\n,,\n,,text\nNULL,,\nuser_id,item_id,note\n"
    assert make_event_file(content).read_events().height == 1
    assert "skipped 3 rows" in caplog.text and "line 5" in caplog.text


@settings(derandomize=True, max_examples=60, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text('a,"\n ', max_size=6).map(lambda text: f"<{text}>"), min_size=1, max_size=5))
def test_standard_csv_round_trips(make_event_file, titles):
    content = io.StringIO()
    csv.writer(content).writerows([("user_id", "a", "b", "title"), *(("u", "", "", title) for title in titles)])
    assert read_titles(make_event_file, content.getvalue()) == titles


def test_extra_cell_is_rejected_if_some_columns_are_unread(make_event_file):
    with pytest.raises(NextpickError, match="line 3 has 5 cells; expected 4"):
        make_event_file("user_id,title,item_id,note\nu,Lamp,a,x\nu,Mug, blue,b,y\n").read_events()
