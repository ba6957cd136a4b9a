"""Short reference agents, to train from a config or to copy."""
