"""One process: its rules, reloads, heartbeat and maintenance."""
