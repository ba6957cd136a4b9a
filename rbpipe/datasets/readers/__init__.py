"""One reader a format.

A reader is a generator function ``read(path, notes, *, options...)``. It yields the source's rows
in order as ``Run``s, and tells ``notes`` whatever it had to derive or leave out.
"""
