"""Schedules for the tests: the built-in ones at many sizes, and random ones that are known to end."""

from itertools import product

from meshwright.schedules import Action, Phase, Schedule, make_schedule, simulate

FORMS = [
    ("gpipe", 1),
    ("gpipe", 2),
    ("1f1b", 1),
    ("interleaved", 1),
    ("interleaved", 2),
    ("interleaved", 3),
    ("zero-bubble", 1),
    ("zero-bubble-v", 2),
]
COSTS = {"F": 1, "B": 2, "I": 1, "W": 1}


def sizes(name):
    every = product(range(1, 7), range(1, 14))
    return [(ranks, count) for ranks, count in every if name != "interleaved" or count >= ranks]


def idle_time(name, ranks, chunks, microbatches):
    """The step's time beyond a rank's own work, when a chunk's forward takes 1 and its backward 2."""
    schedule = make_schedule(name, ranks, chunks, microbatches)
    timeline = simulate(schedule, lambda action: COSTS[action.phase], {})
    return max(slots[-1].end for slots in timeline) - 3 * chunks * microbatches


def neighbour_routes(stages):
    return [route for stage in range(1, stages) for route in [(stage - 1, stage), (stage, stage - 1)]]


def random_routes(rng, stages):
    skips = [(rng.randrange(stages), rng.randrange(stages)) for _ in range(stages)]
    return sorted({route for route in neighbour_routes(stages) + skips if route[0] != route[1]})


def needs(action, stages):
    phase, stage, microbatch = action
    wanted = {
        "F": [("F", stage - 1)],
        "B": [("F", stage), ("B", stage + 1)],
        "I": [("F", stage), ("I", stage + 1)],
        "W": [("I", stage)],
    }
    return [Action(Phase(kind), other, microbatch) for kind, other in wanted[phase] if 0 <= other < stages]


def random_schedule(rng):
    """Runs the actions one at a time in a random legal order, with the stages on random ranks."""
    ranks, chunks, microbatches = rng.randint(1, 4), rng.randint(1, 2), rng.randint(1, 4)
    homes = list(range(ranks)) * chunks
    rng.shuffle(homes)
    kinds = product(map(Phase, rng.choice(["FB", "FIW"])), range(len(homes)))
    upcoming = [Action(phase, stage, 0) for phase, stage in kinds]
    done, orders = set(), [[] for _ in range(ranks)]
    while upcoming:
        action = rng.choice([action for action in upcoming if done.issuperset(needs(action, len(homes)))])
        upcoming.remove(action)
        if action.microbatch + 1 < microbatches:
            upcoming.append(action._replace(microbatch=action.microbatch + 1))
        done.add(action)
        orders[homes[action.stage]].append(action)
    return Schedule("random", tuple(map(tuple, orders)))


def spelled(order):
    return " ".join(f"{action.phase}{action.microbatch}" for action in order)
