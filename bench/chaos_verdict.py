"""What a chaos run found, and whether the proxy kept its promises."""

import collections
import itertools
import statistics
from dataclasses import dataclass, field

from chaos_clients import (
    COMPLETE,
    CUT,
    DISCONNECTED,
    HUNG_UP,
    OUT_OF_RETRIES,
    TURNED_AWAY,
    WORKER_LOST,
)

PROPER = {
    "load": {COMPLETE, HUNG_UP, CUT, OUT_OF_RETRIES, WORKER_LOST},
    "polite": {COMPLETE, WORKER_LOST},
    "engine": {COMPLETE, CUT, WORKER_LOST},
    "stalling": {DISCONNECTED, CUT, WORKER_LOST},
    "large": {COMPLETE, TURNED_AWAY, WORKER_LOST},
}
LONGEST_GAP = 5


@dataclass
class Findings:
    outcomes: dict = field(default_factory=dict)
    events: collections.Counter = field(default_factory=collections.Counter)
    faults: collections.Counter = field(default_factory=collections.Counter)
    #: Megabytes and descriptors.
    samples: list = field(default_factory=list)
    #: The start, each time that the polite key was served, and the end.
    polite_times: list = field(default_factory=list)
    descriptors_before: int = 0
    descriptors_after: int = 0
    in_flight: float = 0
    log: str = ""


def judge(found):
    outcomes, fifth = found.outcomes, len(found.samples) // 5
    fifths = [found.samples[n * fifth : (n + 1) * fifth] for n in range(5)]
    memory, descriptors = (
        [statistics.median(sample[at] for sample in part) for part in fifths] for at in (0, 1)
    )
    gap = max(later - earlier for earlier, later in itertools.pairwise(sorted(found.polite_times)))
    for client, counts in outcomes.items():
        for outcome, count in counts.most_common():
            print(f"{count:8} {client}: {outcome}")
    for name, count in [*found.events.items(), *found.faults.items()]:
        print(f"{count:8} {name}")
    print("MB resident, by fifths of the run:", *(f"{each:.0f}" for each in memory))
    print(f"MB resident at most: {max(found.samples)[0]:.0f}")
    print("Descriptors, by fifths of the run:", *(f"{each:.0f}" for each in descriptors))
    print(f"Descriptors before and after: {found.descriptors_before}, {found.descriptors_after}")
    print(f"Longest that the polite key went unserved: {gap:.1f} s")
    load = outcomes["load"]
    expected = [load[COMPLETE], load[HUNG_UP], load[CUT], outcomes["stalling"][DISCONNECTED]]
    expected += [outcomes["engine"][COMPLETE], outcomes["large"][COMPLETE]]
    promises = {
        "each request ended properly": all(set(outcomes[each]) <= PROPER[each] for each in PROPER),
        "running out of retries was rare": load[OUT_OF_RETRIES] < load.total() / 1000,
        "the polite key was served throughout": gap < LONGEST_GAP,
        "hangs were ended, keys revoked and the cap on memory kept": not found.faults,
        "there was chaos": all(found.events.values()) and all(expected),
        "nothing is in flight": found.in_flight == 0,
        "memory is flat after the first fifth": memory[-1] < 1.1 * memory[1],
        # Health checks keep a connection to each replica, and a scrape has just used one.
        "descriptors were given back": found.descriptors_after <= found.descriptors_before + 10,
        "nothing went wrong inside": "Traceback" not in found.log,
    }
    for promise, held in promises.items():
        print("held  " if held else "BROKEN", promise)
    return all(promises.values())
