"""What the KV cache holds: whose tokens, which cells they share, and what to give up for room."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tokenweir.engine.images.tokens import position_after, whole_tiles
from tokenweir.engine.llama.context import Context
from tokenweir.engine.llama.hardware import free_memory
from tokenweir.engine.scheduling.host_cache import HostCache, common_length

# Trimming in pieces spares a call into llama.cpp for every token.
_TRIM = 64
# A lane that is kept in order is copied after each eviction, so those must be far apart.
_ORDERED_ROOM = 256


@dataclass(eq=False, slots=True)
class Lane:
    """One of llama.cpp's sequences. It is busy with a request, or idle and kept for its prefix."""

    id: int
    #: Only ever appended to. A busy lane's include those still to be computed.
    tokens: "array[int]"
    #: Only lanes with the same salt share anything.
    salt: object
    #: How many of `tokens` are in the cache.
    held: int = 0
    #: How far llama.cpp's position is behind `held`, after images with M-RoPE. Kept while busy.
    lag: int = 0
    is_busy: bool = False
    #: Lengths at which a step must end, so that others can branch off there.
    pauses: set[int] = field(default_factory=set)
    #: The sequence that keeps a recurrent state as it was before the step's draft.
    checkpoint: int | None = None
    #: The cache's count of evictions when this lane was last put in order.
    ordered_at: int = -1

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.held


class Match(NamedTuple):
    lane: Lane | None = None
    length: int = 0


class Lookup(NamedTuple):
    #: The most that can be reused now.
    ready: Match
    #: The most that can be reused once a busy lane has computed it.
    coming: Match
    #: The longest prefix that any lane has in common, reusable or not.
    common: int


class PrefixCache:
    def __init__(self, context: Context, can_cut: bool) -> None:
        layout = context.layout
        self.host = HostCache(context, can_cut, layout.host_bytes)
        self._context = context
        self.can_cut = can_cut
        self._capacity = layout.capacity
        self._busy: list[Lane] = []
        #: Least recently used first.
        self._idle: list[Lane] = []
        self._free_ids = set(range(layout.ids))
        #: For each two lanes, how many of their first cells are the very same ones.
        self._shared = np.zeros((layout.ids, layout.ids), np.int64)
        #: Cells in use. Whoever makes a lane hold more adds to this.
        self.used = 0
        self._evictions = 0

    def look_up(self, tokens: "array[int]", salt: object) -> Lookup:
        wanted = np.array(tokens, np.int32)
        ready, coming, longest = Match(), Match(), 0
        for lane in self._busy + self._idle:
            if lane.salt != salt:
                continue
            known = len(lane.tokens) if lane.is_busy else lane.held
            common = whole_tiles(tokens, common_length(wanted, lane.tokens, known))
            longest = max(longest, common)
            if common > max(lane.held, coming.length):
                coming = Match(lane, common)
            length = whole_tiles(tokens, min(common, lane.held))
            if length > ready.length and self._can_end_at(lane, length):
                ready = Match(lane, length)
        return Lookup(ready, coming, longest)

    def _can_end_at(self, lane: Lane, length: int) -> bool:
        if length == lane.held:
            return True
        shortest = self.can_cut and self._context.shortest_cut(lane.id)
        return self.can_cut and (not shortest or position_after(lane.tokens, length) >= shortest)

    def would_fit(self, tokens: int, reused: Match) -> bool:
        """Whether a lane of this many tokens fits beside the busy ones, all their prompts in."""
        ids = [lane.id for lane in self._busy]
        needed = tokens + sum(len(lane.tokens) for lane in self._busy)
        needed -= int(np.tril(self._shared[np.ix_(ids, ids)]).max(axis=1, initial=0).sum())
        if reused.lane in self._busy:
            needed -= reused.length
        elif reused.lane is not None:
            needed -= min(reused.length, self._shared[reused.lane.id, ids].max(initial=0))
        return needed <= self._capacity

    def bring_back(self, tokens: "array[int]", salt: object, at_hand: int, needed: int) -> bool:
        """Fetch a longer prefix from host memory. True means that the idle lanes have changed."""
        if (saved := self.host.find(tokens, salt, at_hand)) is None:
            return False
        # It will share no cells with the busy lanes.
        held = len(saved.tokens)
        if not self.would_fit(max(held, needed), Match()):
            return False
        if self.make_room(held):
            lane = Lane(self._take_id(), saved.tokens, salt)
            if self._context.restore(lane.id, saved.state):
                lane.held = held
                self.used += held
                self._idle.append(lane)
            else:
                self._drop(lane)
        return True

    def open(self, tokens: "array[int]", salt: object, reused: Match) -> Lane:
        source = reused.lane
        if source in self._idle:
            self._idle.remove(source)
            self._idle.append(source)
        lane = Lane(self._take_id(), tokens, salt, is_busy=True)
        if source is not None:
            self._share(source, lane, reused.length)
        self._busy.append(lane)
        return lane

    def close(self, lane: Lane) -> None:
        """The request is done with the lane. What it computed stays for others."""
        self._busy.remove(lane)
        lane.is_busy = False
        self._keep(lane)

    def put_in_order(self, lane: Lane, cells: int) -> None:
        """Before a step of this many cells, see that a lone lane's new cells follow its old ones.

        Attention is summed in the order of the cells, and the rounding depends on that order.
        llama.cpp takes the first free cell, which after an eviction may lie before the lane's own.
        So the lane is copied out and back, into the first free cells.
        """
        if self._busy != [lane]:
            return
        if not (self.can_cut or self._free_ids):
            self._free(self._take_id())  # Or a checkpoint would evict a lane after all this.
        if lane.ordered_at == self._evictions and self.used + cells <= self._capacity:
            return
        self._drop_contained_in(lane)
        # The copy shares no cells. If there is no room for all this, no lane is left to share with.
        self.make_room(int(self._shared[lane.id].max()) + max(cells, lane.pending) + _ORDERED_ROOM)
        # An exact repeat is not worth running out of memory for.
        if lane.held and (size := self._context.bytes_of(lane.id)) < free_memory() / 2:
            state = self._context.save(lane.id, size)
            self.used += int(self._shared[lane.id].max())
            self._shared[lane.id] = self._shared[:, lane.id] = 0
            self._context.cut(lane.id, 0)
            if not self._context.restore(lane.id, state):
                raise RuntimeError("the KV cache has no room for a sequence that it held")
        lane.ordered_at = self._evictions

    def checkpoint(self, lane: Lane) -> None:
        """Before a draft. A recurrent state has no other way back from a wrong one."""
        if not self.can_cut:
            lane.checkpoint = self._take_id()
            self._context.copy(lane.id, lane.checkpoint)

    def settle(self, lane: Lane, count: int, is_all: bool) -> bool:
        """Keep only `count` tokens of a step with a draft. False if it could keep none."""
        if lane.checkpoint is not None and not is_all:
            self._context.cut(lane.id, 0)
            self._context.copy(lane.checkpoint, lane.id)
        elif not is_all:
            self._context.cut(lane.id, lane.held - lane.lag + count)
        self.drop_checkpoint(lane)
        return is_all or self.can_cut

    def drop_checkpoint(self, lane: Lane) -> None:
        if lane.checkpoint is not None:
            self._free(lane.checkpoint)
            lane.checkpoint = None

    def keep_copy(self, lane: Lane) -> None:
        """Keep the lane as it is now. A recurrent state has no other way back to this point."""
        copy = Lane(self._take_id(), lane.tokens, lane.salt)
        self._share(lane, copy, lane.held)
        self._keep(copy)

    def _keep(self, lane: Lane) -> None:
        """Of two lanes of which one can stand in for the other, only that one stays."""
        self._drop_contained_in(lane)
        shared = self._shared[lane.id].tolist()
        for other in self._idle:
            if shared[other.id] == lane.held and self._can_end_at(other, lane.held):
                return self._drop(lane)
        return self._idle.append(lane) if lane.held else self._drop(lane)

    def _drop_contained_in(self, lane: Lane) -> None:
        shared = self._shared[lane.id].tolist()
        for other in self._idle.copy():
            if shared[other.id] == other.held and self._can_end_at(lane, other.held):
                self._idle.remove(other)
                self._drop(other)

    def make_room(self, cells: int) -> bool:
        """Give up the stalest idle tokens until this many more fit, or say that they cannot."""
        while (short := self.used + cells - self._capacity) > 0:
            if not self._idle:
                return False
            self._offer_to_host(lane := self._idle[0])
            length = whole_tiles(lane.tokens, lane.held - max(short, _TRIM))
            if length > self._shared[lane.id].max() and self._can_end_at(lane, length):
                self._context.cut(lane.id, position_after(lane.tokens, length))
                self.used -= lane.held - length
                lane.held = length
                self._evictions += 1
            else:
                self._drop(self._idle.pop(0))
        return True

    def forget_idle(self) -> bool:
        """Drop every idle lane, and say whether there was any."""
        idle, self._idle = self._idle, []
        for lane in idle:
            self._drop(lane)
        return bool(idle)

    def _take_id(self) -> int:
        if not self._free_ids:
            self._offer_to_host(self._idle[0])
            self._drop(self._idle.pop(0))
        # The lowest, since llama.cpp batches recurrent sequences only if their ids are adjacent.
        lowest = min(self._free_ids)
        self._free_ids.remove(lowest)
        return lowest

    def _offer_to_host(self, lane: Lane) -> None:
        # A recurrent state is of no use to a lane that merely shares its cells.
        staying = int(self._shared[lane.id].max()) if self.can_cut else 0
        self.host.offer(lane.id, lane.tokens[: lane.held], lane.salt, lane.held - staying)

    def _share(self, source: Lane, lane: Lane, length: int) -> None:
        self._context.copy(source.id, lane.id)
        position = position_after(lane.tokens, length)
        if length < source.held and not self._context.cut(lane.id, position):
            raise RuntimeError("llama.cpp could not cut a sequence")
        lane.held, lane.lag = length, length - position
        shared = np.minimum(self._shared[source.id], length)
        shared[source.id] = length
        self._shared[lane.id] = self._shared[:, lane.id] = shared

    def _drop(self, lane: Lane) -> None:
        freed = lane.held - int(self._shared[lane.id].max())
        self.used -= freed
        self._evictions += freed > 0
        self._free(lane.id)

    def _free(self, lane_id: int) -> None:
        self._context.cut(lane_id, 0)
        self._shared[lane_id] = self._shared[:, lane_id] = 0
        self._free_ids.add(lane_id)
