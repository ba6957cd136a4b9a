"""The integers that every arena holds, by index. In a shared arena all processes see them."""

WRITTEN = 0  # rows written
SAMPLED = 1  # rows handed out
VERSION = 2  # changes of any kind
ROW_VERSION = 3  # changes to rows
ERA = 4  # times that all rows were dropped or replaced
LOADS = 5  # times that they were replaced
DIRTY = 6  # set during a change, so still set if its process died
FINISHED = 7
DRAWN = 8  # set once a batch has been planned
LIVE = 9  # set by a write after that: the rows are not a fixed dataset
READERS = 10  # other processes that have begun to sample
ALPHA = 11  # the bits of a float
BETA = 12  # likewise
LARGEST_WRITE = 13  # for the rate limiter's deadlock check
LARGEST_BATCH = 14
LISTING = 15  # where in a shared file the published directory is described
POLICY_VERSION = 16  # what users call `buffer.version`
SAVER = 17  # the process of the save that has yet to read some rows, or 0
SAVES = 18  # how many such saves there have been
COUNTERS = 19
