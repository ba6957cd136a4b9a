"""Which rows make a batch: samplers, their epochs and their priorities."""
