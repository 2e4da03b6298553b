"""Everything that uses Kafka: clients, the Faust worker, ingestion and the HTTP server."""
