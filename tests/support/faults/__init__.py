"""The fault harness: workers under load, fault injectors, and an oracle that checks every output."""
