"""Passes over a source of batches: planning, handing out, epochs, ranks and their saved state."""
