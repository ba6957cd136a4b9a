"""Queues, groups and retention rules: buffers whose rows leave for other reasons than their age."""
