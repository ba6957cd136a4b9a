"""A buffer's state, and every change to it."""
