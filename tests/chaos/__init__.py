"""The fault campaign and the soak; see docs/faults.md."""
