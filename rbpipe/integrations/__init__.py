"""Bridges to Lightning, Gymnasium and Ray. Each is imported on first use."""
