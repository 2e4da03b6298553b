import pytest

from nextpick.config.model_specs import MODEL_SPECS, ModelSpec
from nextpick.models.collaborative.als import Als
from nextpick.models.testing import check_model


@pytest.mark.parametrize("name", MODEL_SPECS)
def test_model_passes_the_contract(name):
    check_model(name, is_personalized=name != "popular")


def test_contract_rejects_a_model_that_ignores_the_history():
    with pytest.raises(AssertionError, match="Precision for a new user"):
        check_model("popular")


class PaddingDependentAls(Als):
    def encode_queries(self, histories):
        return super().encode_queries(histories) * histories.items.shape[1]


def test_contract_rejects_an_external_model_that_depends_on_padding(monkeypatch):
    monkeypatch.setitem(MODEL_SPECS, "external", ModelSpec("history", f"{__name__}:PaddingDependentAls"))
    with pytest.raises(AssertionError, match="depend on padding"):
        check_model("external")
