"""Which tokens go into the next step: one for each stream, and pieces of prompts beside them."""

from tokenweir.engine.llama.context import Layout
from tokenweir.engine.scheduling.fairness import by_client
from tokenweir.engine.scheduling.sequence import Sequence

#: A sequence, and how many of its tokens to compute.
Piece = tuple[Sequence, int]
# How long a piece of a prompt may hold up the streams, and the least that is worth a step.
_PAUSE_SECONDS = 0.2
_LEAST_PIECE = 32
# In a step of unequal pieces, each token is weighed against every sequence's cells and masked.
# Past this many such pairs, a step of its own is cheaper for the piece.
_MOST_IDLE_PAIRS = 2**21


class Planner:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._tokens_a_pause = _LEAST_PIECE
        self._is_prompts_turn = False
        self._rotation = 0

    def note_speed(self, tokens: int, seconds: float) -> None:
        if tokens >= _LEAST_PIECE:
            self._tokens_a_pause = max(_LEAST_PIECE, int(tokens / seconds * _PAUSE_SECONDS))

    def most_of_an_image(self, running: list[Sequence]) -> int:
        """In a step of its own."""
        is_holding_up = any(sequence.is_replying for sequence in running)
        most = self._layout.step_tokens
        return min(most, self._tokens_a_pause) if is_holding_up else most

    def plan(self, running: list[Sequence]) -> list[Piece]:
        """`running` is oldest first."""
        streams, feeding = [], []
        for sequence in running:
            if len(sequence.tokens) - sequence.lane.held == 1:
                streams.append((sequence, 1))
            else:
                feeding.append(sequence)
        is_prompts_turn, self._is_prompts_turn = self._is_prompts_turn, False
        if not feeding:
            return streams
        room = self._layout.step_tokens - len(streams)
        if any(sequence.is_replying for sequence in running):
            room = min(room, self._tokens_a_pause)
        # A step without streams is sure to take its first piece, so each client gets to be first.
        self._rotation += is_prompts_turn or not streams
        prompts = self._among_clients(feeding, room, self._layout.step_outputs - len(running))
        step = _affordable([] if is_prompts_turn else streams, prompts)
        if streams and not is_prompts_turn and len(step) < len(streams) + len(prompts):
            self._is_prompts_turn = True
        return step

    def _among_clients(self, feeding: list[Sequence], room: int, outputs: int) -> list[Piece]:
        """Equal shares, and what one client does not need goes to the others."""
        groups = sorted(by_client(feeding).values(), key=lambda g: sum(s.lane.pending for s in g))
        shares = []
        for at, group in enumerate(groups):
            share = -(-room // (len(groups) - at))
            shares.append(self._share_out(group, share, outputs // len(groups)))
            room -= sum(count for _, count in shares[-1])
        first = self._rotation % len(shares)
        return [piece for pieces in shares[first:] + shares[:first] for piece in pieces]

    @staticmethod
    def _share_out(feeding: list[Sequence], room: int, outputs: int) -> list[Piece]:
        """Oldest first, but much shorter ones get up to half the room, to slip past a long one."""
        longer = feeding[0].lane.pending // 4
        short = [each for each in feeding if each.lane.pending < longer]
        short.sort(key=lambda each: each.lane.pending)
        others = [each for each in feeding if each.lane.pending >= longer]
        pieces = []
        for group, kept_back in ((short, room // 2), (others, 0)):
            for sequence in group:
                lane = sequence.lane
                ahead = [pause - lane.held for pause in lane.pauses if pause > lane.held]
                count = min(sequence.text_ahead, sequence.longest_piece, room - kept_back, *ahead)
                if sequence.unscored:
                    count = min(count, outputs + 1)
                    outputs -= max(count - 1, 0)
                if count > 0:
                    pieces.append((sequence, count))
                    room -= count
        return pieces


def _affordable(streams: list[Piece], prompts: list[Piece]) -> list[Piece]:
    step = streams.copy()
    tokens, cells = len(step), sum(sequence.lane.held for sequence, _ in step)
    for sequence, count in prompts:
        own = sequence.lane.held + count
        if count < _LEAST_PIECE or count * cells + tokens * own <= _MOST_IDLE_PAIRS:
            step.append((sequence, count))
            tokens, cells = tokens + count, cells + own
    return step
