"""What all transports share, so that each has only its broker's own behaviour."""
