"""One reader a format.

A reader is a generator function ``read(place, options, notes)``. It yields the source's rows in
order as ``Run``s or, if the source keeps its episodes apart, the chosen ones as ``Episode``s. It
tells ``notes`` whatever it had to derive or leave out.
"""
