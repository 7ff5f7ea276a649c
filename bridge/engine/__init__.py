"""Runs rules. worker.py has the drain loop."""
