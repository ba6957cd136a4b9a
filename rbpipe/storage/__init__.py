"""What a buffer holds, and where."""
