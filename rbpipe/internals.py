"""All that the outer packages may use of the core, besides its public names.

It may change in any release. So may the ``internals`` of a buffer or a loader.
"""

from rbpipe.batch import BOOKKEEPING, INDEX, PADDING, ROW_ID, WEIGHT, RowList, new_batch
from rbpipe.buffer import BaseBuffer, Writer, as_read
from rbpipe.checkpoint import folder, storage_for
from rbpipe.checkpoint.codec import Later, pack
from rbpipe.checkpoint.manifest import MANIFEST, VERSION
from rbpipe.checkpoint.snapshot import Restored, SavedRows
from rbpipe.checkpoint.unsaved import Unsaved
from rbpipe.kernels.heap import SLAB_SHIFT, Values
from rbpipe.kernels.random import derive, permute
from rbpipe.kernels.reading import Move
from rbpipe.kernels.ring import CLOCK_COLUMNS, CUT, HEAD
from rbpipe.loader import steer
from rbpipe.lock import Lock, signals_deferred
from rbpipe.passes.buffer_source import store_of
from rbpipe.passes.epochs import Epochs, LoaderOptions, Steering
from rbpipe.passes.iterable import BUFFER_ARGUMENTS, ReplaySource, choose_seed
from rbpipe.passes.joining import concatenated
from rbpipe.passes.ranks import Share, from_all_ranks, rank_and_world
from rbpipe.passes.runner import Runner
from rbpipe.passes.source import Source
from rbpipe.pipeline import wire
from rbpipe.pipeline.stage import Transform, as_stages
from rbpipe.pipeline.transfer import map_tensors
from rbpipe.rows.convert import NUMPY_DTYPES, as_bytes, as_dtype, integers, on_host
from rbpipe.rows.episodes import END_FLAGS, USUAL_TRAJ_KEYS, EpisodeRule
from rbpipe.rows.ragged import PADDED, Ragged, padded_alike
from rbpipe.rows.schema import (
    Columns,
    Field,
    Leaves,
    Schema,
    declared_dtypes,
    lookup,
    nested,
    some_rows,
    spellings,
)
from rbpipe.sampling.orders import Cursors
from rbpipe.sampling.plans import Cursor, Lapsed, Order, Overwritten, Request
from rbpipe.sampling.samplers import HOOKS, is_own_code
from rbpipe.storage import storages
from rbpipe.storage.arena import Arena, Directory
from rbpipe.storage.columns.column import Encoded, Kept, Site, as_objects, distinct, site_name
from rbpipe.storage.columns.heap import Heap, as_extent
from rbpipe.storage.columns.objects import OBJECTS, independent
from rbpipe.storage.layout import BYTES, RAGGED, describe, record_layout, under_next
from rbpipe.storage.memory import map_file
from rbpipe.storage.share_next import twinned
from rbpipe.storage.storages import Storage, given_rows
from rbpipe.storage.table import Table
from rbpipe.storage.timeline import Geometry
from rbpipe.store.config import Config
from rbpipe.store.indexing import addressed_priorities, check_occupied, ids_in_slots
from rbpipe.store.limiter import (
    AWAITED_BY_BATCHES,
    Ledger,
    check_capacity,
    timeout_of,
    too_few_rows,
)
from rbpipe.store.writes import Write, checked_write, choose_streams, fields_to_update
from rbpipe.threads import Patience
from rbpipe.views.view import Tapped
