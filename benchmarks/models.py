"""The accuracy of every model, ablations, other libraries' implementations, and the cost of training all models."""

from dataclasses import replace
from functools import partial

from benchmarks import ablations, model_accuracy
from benchmarks.accuracy import DOCUMENTED_DATASETS
from benchmarks.options import create_parser, create_result_writer, get_dataset
from benchmarks.peers.compare import PEERS, compare_with_peer

ACCURACY_SECTIONS = {
    **{
        name: partial(model_accuracy.score_sequence_models, name=name, models=("gru", "lstm", "carnn"))
        for name in DOCUMENTED_DATASETS
    },
    "context": partial(model_accuracy.score_sequence_models, name="foursquare-nyc-weather", models=("gru", "carnn")),
    "strnn": ablations.score_spatiotemporal_inputs,
    "rating": model_accuracy.score_rating_models,
    "topn": model_accuracy.score_topn_models,
    "citeulike-p10": partial(model_accuracy.score_citeulike_models, sample="p10"),
    "citeulike-p1": partial(model_accuracy.score_citeulike_models, sample="p1"),
    "cold-users": ablations.score_cold_users,
    "cold-items": ablations.score_cold_items,
    "social": ablations.score_sparse_users,
    **{f"peer-{name}": partial(compare_with_peer, name=name) for name in PEERS},
}
COST_SECTIONS = {f"all-{name}": name for name in ("ml-100k", "diginetica")}


def main() -> None:
    arguments = create_parser(__doc__, ACCURACY_SECTIONS | COST_SECTIONS).parse_args()
    dataset, results = get_dataset(arguments), create_result_writer("models", arguments)
    for section in arguments.only:
        if section in COST_SECTIONS:
            result, environment = replace(dataset, name=COST_SECTIONS[section]).read_training_record("all")
            values = {"release_count": len(result.output.split())} | result.resource_usage
            results.write_entry(section, values, environment)
        else:
            results.write_entry(section, ACCURACY_SECTIONS[section](dataset))


if __name__ == "__main__":
    main()
