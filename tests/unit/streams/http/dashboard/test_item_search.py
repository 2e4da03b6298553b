import pytest

from nextpick.streams.http.dashboard.item_search import fold_text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Café CRÈME", "cafe creme"),
        ("Cafe\N{COMBINING ACUTE ACCENT}", "cafe"),
        ("Straße, SMØRREBRØD, Łódź, Œuf", "strasse, smorrebrod, lodz, oeuf"),
        ("İSTANBUL", "istanbul"),
        ("帐篷", "帐篷"),
    ],
)
def test_case_and_accents_are_folded(text, expected):
    assert fold_text(text) == expected
