"""One rule at work. Start with `worker.py`, which has the drain loop."""
