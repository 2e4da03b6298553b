"""Kafka clients, topics, producers and consumers, on aiokafka and independent of Faust."""
