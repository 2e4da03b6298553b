"""Other ways to serve a GRU from Kafka in Python. Each module takes the arguments BROKERS PREFIX STORE."""
