"""Values that do not fit a record, which holds a handle for each."""
