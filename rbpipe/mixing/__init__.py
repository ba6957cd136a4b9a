"""Several buffers as one feed: each part of a feed, made of theirs."""
