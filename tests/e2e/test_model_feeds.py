from nextpick.config.model_specs import MODEL_SPECS
from tests.support.model_releases import get_pipeline, make_query, train_model
from tests.support.serving import recommend_item_ids
from tests.support.synthetic_events import START_TIME


def test_every_model_answers_an_event_from_kafka(deployment, save_releases):
    settings = "".join(f'[feeds.{name}]\nexclude = "seen"\n' for name in MODEL_SPECS)
    (deployment.directory / "nextpick.toml").write_text(settings)
    for name in MODEL_SPECS:
        save_releases(deployment.store, train_model(name).release)
    deployment.start_worker()
    deployment.send_events([{"session_id": "s", "user_id": "u5", "item_id": "9", "rating": 5, "timestamp": START_TIME}])
    for name in MODEL_SPECS:
        [record] = deployment.read_recommendations(deployment.create_consumer(f"recommendations.{name}"), 1)
        assert (record["feed"], record["model"], record["release"]) == (
            name,
            name,
            train_model(name).release.manifest.id,
        )
        assert [record["items"]] == recommend_item_ids(get_pipeline(name), [make_query([9], "u5")], 20)
