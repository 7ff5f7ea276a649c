"""What the store knows of configs and their rules, so that each is recognised however it is spelt."""
