"""How long a step of each size takes on this machine, learnt from the steps themselves.

A size that has seldom been tried is taken to be a little cheaper than it looks. So it gets tried
whenever it might be the best choice, and no separate calibration is needed.

A GPU replays a recording of the last step, as long as the size and the sequences stay the same.
After a change, one step runs without a recording and the next makes a new one, and both take
longer. The curves leave that out, so that whoever chooses a change can add it.
"""

import copy
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Above this many tokens, tiled kernels are as quick as those that go row by row, or quicker.
_MOST_BY_ROWS = 7
# Tiles are four tokens wide, and an odd rest costs about as much as a whole one.
_TILE = 4
#: The factor on a cost that has been measured 0, 1, 2 and more times.
_HOPE = (0.85, 0.85, 0.93, 1.0)
# Beyond the largest size measured, a cost is taken to grow with this power of the size.
_GROWTH_ON_CPU, _GROWTH_ON_GPU = 0.7, 0.2
_STEPS_TO_FORGET_ONE, _STEPS_AN_ESTIMATE = 256, 16
_LEARNING_RATE = 0.25


class Estimate(NamedTuple):
    #: By the number of tokens in the step.
    seconds: NDArray[np.float64]
    #: For each size, whether the CPU's row-by-row kernels are the quicker.
    by_rows: NDArray[np.bool_]
    #: What each of the two steps after a change takes on top.
    change: float = 0


def are_round(sizes: NDArray[np.int_]) -> NDArray[np.bool_]:
    """Above one tile, a part of another gives fewer tokens a second than the whole of it."""
    return np.less(sizes, _TILE) | np.equal(sizes % _TILE, 0)


def _in_whole_tiles(sizes: NDArray[np.int_]) -> NDArray[np.int_]:
    """Rounded up, but for the sizes that can go row by row."""
    return np.where(sizes > _MOST_BY_ROWS, -(-sizes // _TILE) * _TILE, sizes)


def usual_costs(most: int, on_gpu: bool) -> Estimate:
    """For a step whose size must not depend on what ran before. One token takes 1."""
    sizes = np.arange(most + 1)
    seconds = 1.5 + 0.025 * sizes if on_gpu else 2 + 0.25 * np.ceil(sizes / _TILE) * _TILE
    seconds[:2] = 1
    return Estimate(seconds, np.zeros(most + 1, np.bool_))


class _Curve:
    """The costs under one set of conditions. A cost is its shape times the machine's pace."""

    def __init__(self, most: int, on_gpu: bool, change: float) -> None:
        self._sizes = np.arange(most + 1)
        self._change = change
        self._on_gpu = on_gpu
        self._pace = 1.0
        #: For a size and kind of kernel, its shape and times measured. The stalest comes first.
        self._measured: dict[tuple[int, bool], tuple[float, int]] = {}
        self._last = (0, False)
        self._steps = 0
        self._estimate: Estimate | None = None

    def as_a_guess(self) -> "_Curve":
        guess = copy.copy(self)
        guess._measured = {key: (shape, 0) for key, (shape, _) in self._measured.items()}
        guess._estimate = None
        return guess

    def note(self, size: int, by_rows: bool, seconds: float) -> None:
        key, found = (size, by_rows), seconds / self._pace
        shape, times = self._measured.pop(key, (found, 0))
        if times < len(_HOPE) - 1:
            # Whatever disturbs a step makes it slower, so the quickest of a few is the truest.
            shape = min(shape, found) if times else found
            self._estimate = None
        else:
            change = min(found / shape, 1.5) ** _LEARNING_RATE
            if key == self._last:
                self._pace *= change
            else:
                shape *= change
        self._measured[key], self._last = (shape, min(times + 1, len(_HOPE) - 1)), key
        self._steps += 1
        if self._steps % _STEPS_AN_ESTIMATE == 0:
            self._estimate = None
        if self._steps % _STEPS_TO_FORGET_ONE == 0:
            # A size that was measured at a bad moment would never be tried again.
            shape, _ = self._measured.pop(stalest := next(iter(self._measured)))
            if stalest[0] == 1:
                self._measured[stalest] = (shape, 0)

    def estimate(self) -> Estimate:
        if self._estimate is None:
            tiled = self._shapes(by_rows=False)
            rows = np.full(len(tiled), math.inf)
            if not self._on_gpu:
                rows[2 : _MOST_BY_ROWS + 1] = self._shapes(by_rows=True)[2 : _MOST_BY_ROWS + 1]
            seconds = np.minimum(tiled, rows) * self._pace
            self._estimate = Estimate(seconds, rows < tiled, self._change)
        return self._estimate

    def _shapes(self, by_rows: bool) -> NDArray[np.float64]:
        known = sorted(
            (size, *each)
            for (size, kind), each in self._measured.items()
            if kind == by_rows or size == 1
        )
        sizes, shapes, times = (list(column) for column in zip(*known, strict=True))
        wanted = self._sizes if by_rows else _in_whole_tiles(self._sizes)
        guessed: NDArray[np.float64] = np.interp(wanted, sizes, shapes)
        growth = _GROWTH_ON_GPU if self._on_gpu else _GROWTH_ON_CPU
        guessed *= np.maximum(wanted / sizes[-1], 1) ** growth * _HOPE[0]
        guessed[sizes] = np.multiply(shapes, np.take(_HOPE, times))
        return guessed


class StepCosts:
    """A curve for each number of threads and each doubling of the tokens to attend to."""

    def __init__(self, most: int, on_gpu: bool, seconds_for_one: float, change: float = 0) -> None:
        self._curve = _Curve(most, on_gpu, change)
        self._change = change
        self._curve.note(1, False, seconds_for_one)
        self._curves: dict[tuple[int, int], _Curve] = {}

    def estimate(self, threads: int, depth: int) -> Estimate:
        return self._under(threads, depth).estimate()

    def note(
        self, threads: int, depth: int, size: int, by_rows: bool, seconds: float, repeats: int = 2
    ) -> None:
        """`repeats` is how many steps just before this one had its size and its sequences."""
        if not repeats:
            seconds = max(seconds - self._change, seconds / 2)
        # What it takes to make a recording varies too much to be taken out.
        if repeats != 1 or not self._change:
            self._under(threads, depth).note(size, by_rows, seconds)

    def _under(self, threads: int, depth: int) -> _Curve:
        conditions = (threads, (depth // 512).bit_length())
        if conditions not in self._curves:
            self._curves[conditions] = self._curve.as_a_guess()
        self._curve = self._curves[conditions]
        return self._curve
