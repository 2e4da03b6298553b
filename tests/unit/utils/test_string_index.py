from hypothesis import given
from hypothesis import strategies as st

from nextpick.utils.string_index import StringIndex


@given(st.lists(st.text(max_size=3), unique=True), st.lists(st.text(max_size=3)))
def test_indices_equal_those_of_a_dict(strings, other_strings):
    expected, queries = {string: index for index, string in enumerate(strings, 1)}, ["", *other_strings, *strings]
    assert StringIndex(strings).get_indices(queries).tolist() == [expected.get(query, 0) for query in queries]
