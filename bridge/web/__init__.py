"""The HTTP intake, the JSON API, the metrics and the console."""
