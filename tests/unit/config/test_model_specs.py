import pytest

from nextpick.config.model_specs import MODEL_SPECS, list_models, reads_users
from nextpick.models.base import HistoryModel, SequenceEncoder


@pytest.mark.parametrize("name", MODEL_SPECS)
def test_class_implements_the_interface_of_its_family(name):
    spec = MODEL_SPECS[name]
    assert issubclass(spec.load_class(), SequenceEncoder if spec.is_sequential else HistoryModel)


def test_only_strnn_reads_users_among_sequence_models():
    assert [name for name in list_models("sequence") if reads_users([name])] == ["strnn"]


def test_content_models_follow_from_their_required_data():
    content_models = [name for name, spec in MODEL_SPECS.items() if spec.reads_content]
    assert content_models == ["content", "ctr", "cdl", "convmf", "asdae"]
