"""Consumers that read Kafka topics into the history, the catalogue and the trainer."""
