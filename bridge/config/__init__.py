"""From a TOML file to validated settings."""

from bridge.config.loader import load
from bridge.config.model import Config, Rule, Topic

__all__ = ["Config", "Rule", "Topic", "load"]
