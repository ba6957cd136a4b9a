"""All compiled code. It works on arrays, and imports nothing from the rest of rbpipe."""
