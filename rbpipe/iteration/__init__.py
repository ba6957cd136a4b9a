"""Passes over rows: planning batches, handing them out, and knowing where a pass is."""
