"""A buffer's state under its one lock, and everything that changes it."""
