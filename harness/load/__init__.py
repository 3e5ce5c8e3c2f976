"""The streaming HTTP client, which sends request rounds and records their timings."""
