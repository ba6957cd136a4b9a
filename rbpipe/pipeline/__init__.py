"""Running stages over batches, in order. It knows nothing of replay."""
