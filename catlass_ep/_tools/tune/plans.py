"""Shares an error among the parts, so that it buys the most time."""

import math
from collections.abc import Callable, Sequence

from catlass_ep._tools.tune.parts import STORED, Part

Plan = dict[Part, str]  # a precision for each part

_MOST_TRIALS = 8
# The search aims at the first share of the allowed error, and is content with the second.
_AIM = 0.98
_NEAR_ENOUGH = 0.95
_LARGEST_STEP = 16


def fastest_plan(parts: Sequence[Part]) -> Plan:
    return {part: min(part.seconds, key=part.seconds.__getitem__) for part in parts}


def search(parts: Sequence[Part], max_error: float, error_of: Callable[[Plan], float]) -> Plan:
    """The fastest plan found that ``error_of`` has measured to be within the error.

    The parts' effects only predict a plan's error. So each measurement corrects the budget for the next.
    """
    best = dict.fromkeys(parts, STORED)
    budget = max_error**2
    passed = 0.0
    failed = math.inf
    for _ in range(_MOST_TRIALS):
        # An output of indices shows no effect until an index flips. Yet no rounding is free.
        plan = _plan_within(parts, budget, least_effect=max_error / 1000)
        error = error_of(plan)
        if error > max_error:
            failed = budget
        else:
            passed = budget
            best = min(best, plan, key=_seconds_of)
            if error >= _NEAR_ENOUGH * max_error:
                break
        step = (_AIM * max_error / error) ** 2 if error else _LARGEST_STEP
        budget *= min(max(step, 1 / _LARGEST_STEP), _LARGEST_STEP)
        if not passed < budget < failed:
            budget = math.sqrt(passed * failed)
    return best


def _seconds_of(plan: Plan) -> float:
    return sum(part.seconds[precision] for part, precision in plan.items())


def _plan_within(parts: Sequence[Part], budget: float, least_effect: float) -> Plan:
    """Again and again takes the change that saves the most time for its cost.

    Rounding errors are independent, so their squares add up, and ``budget`` is for the sum of those.
    """

    def cost(part: Part, precision: str) -> float:
        return 0.0 if precision == STORED else max(part.effects[precision], least_effect) ** 2

    plan = dict.fromkeys(parts, STORED)
    while True:
        changes = []
        for part, now in plan.items():
            for precision, seconds in part.seconds.items():
                saved = part.seconds[now] - seconds
                added = cost(part, precision) - cost(part, now)
                if saved > 0 and added <= budget:
                    changes.append((added / saved, added, part, precision))
        if not changes:
            return plan
        _, added, part, precision = min(changes, key=lambda change: change[0])
        plan[part] = precision
        budget -= added
