"""The integers that every arena holds, by index. In a shared arena all processes see them."""

WRITTEN = 0  # rows written
SAMPLED = 1  # rows handed out
ROW_VERSION = 2  # changes to rows
ERA = 3  # times that all rows were dropped or replaced
LOADS = 4  # times that they were replaced
DIRTY = 5  # set during a change, so still set if its process died
FINISHED = 6
DRAWN = 7  # set once a batch has been planned
LIVE = 8  # set by a write after that: the rows are not a fixed dataset
READERS = 9  # other processes that have begun to sample
ALPHA = 10  # the bits of a float
BETA = 11  # likewise
LARGEST_WRITE = 12  # for the rate limiter's deadlock check
LARGEST_BATCH = 13
LISTING = 14  # where in a shared file the published directory is described
POLICY_VERSION = 15  # what users call `buffer.version`
SAVER = 16  # the process of the save that has yet to read some rows, or 0
WANTED = 17  # one more than a cell that a writer is waiting for it to read
COUNTERS = 18
