"""Benchmarks against real brokers, side by side with other tools: `python -m bench --help`."""
