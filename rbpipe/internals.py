"""All that the outer packages may use of the core, besides its public names.

It may change in any release. So may the ``internals`` of a buffer or a loader.
"""

from rbpipe.batch import (
    BOOKKEEPING,
    INDEX,
    PADDING,
    ROW_ID,
    WEIGHT,
    Batch,
    RowList,
    cuts_of,
    new_batch,
    new_strings,
)
from rbpipe.buffer import priority_field
from rbpipe.checkpoint import folder, storage_for
from rbpipe.checkpoint.codec import pack, unpack
from rbpipe.checkpoint.manifest import MANIFEST, VERSION
from rbpipe.checkpoint.snapshot import Restored, SavedRows
from rbpipe.checkpoint.unsaved import Unsaved
from rbpipe.iteration.epochs import Epochs, LoaderOptions, Steering
from rbpipe.iteration.feed import Feed, Patience, Ticket
from rbpipe.iteration.local import StoreFeed, store_of
from rbpipe.iteration.ranks import Share, from_all_ranks, rank_and_world
from rbpipe.iteration.runner import Runner
from rbpipe.iteration.source import BUFFER_ARGUMENTS, ReplaySource, choose_seed
from rbpipe.kernels.counters import DRAWN, FINISHED, LIVE
from rbpipe.kernels.heap import SLAB_SHIFT, Values
from rbpipe.kernels.random import derive, permute
from rbpipe.kernels.reading import Move
from rbpipe.kernels.ring import CLOCK_COLUMNS, CUT, HEAD
from rbpipe.loader import steer
from rbpipe.lock import Lock, signals_deferred
from rbpipe.pipeline.stage import Transform, as_stages
from rbpipe.pipeline.transfer import map_tensors
from rbpipe.rows.convert import NUMPY_DTYPES, as_bytes, as_dtype, integers, on_host
from rbpipe.rows.episodes import END_FLAGS, USUAL_TRAJ_KEYS, EpisodeRule
from rbpipe.rows.ragged import PADDED, Ragged
from rbpipe.rows.schema import (
    Columns,
    Field,
    Leaves,
    Schema,
    declared_dtypes,
    lookup,
    nested,
    spellings,
)
from rbpipe.sampling.orders import SamplerSchedule
from rbpipe.sampling.plans import Order, Overwritten, Plan, Request
from rbpipe.sampling.samplers import HOOKS, is_own_code, weighs_every_step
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
from rbpipe.store.indexing import addressed_priorities, check_occupied, ids_in_slots, row_ids
from rbpipe.store.limiter import Ledger, WaitTimeout, check_capacity, deadline_after
from rbpipe.store.planner import Planner
from rbpipe.store.writes import Write, checked_write, choose_streams
from rbpipe.views.view import finishes
