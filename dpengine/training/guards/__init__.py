"""Checks that run beside every training step. To add one, subclass `Guard` and list it here."""

from dpengine.training.guards.diverged_state import DivergedState
from dpengine.training.guards.fast_paths import StaleWeights, WrongSums
from dpengine.training.guards.guard import Guard
from dpengine.training.guards.inexact import InexactStep, SerialReplicas
from dpengine.training.guards.no_gradient import NoGradient
from dpengine.training.guards.non_finite import NonFinite
from dpengine.training.guards.ported_script import LeftInEvalMode, OwnBackward, TokenCounts
from dpengine.training.guards.stray_parameters import StrayParameters
from dpengine.training.guards.written_weights import WrittenWeights
from dpengine.training.runner import ReplicaRunner
from dpengine.training.step_types import UpdatePlan


def guards_for(runner: ReplicaRunner, plan: UpdatePlan, quiet: bool = False) -> list[Guard]:
    """In the order that they run. With `quiet`, those that only tell the user are left out.

    A guard that reads `result.is_finite` must come after `NonFinite`, which sets it.
    """
    checks = [StaleWeights(runner), WrongSums(runner)] if runner.world.width > 1 else []
    checks += [
        NoGradient(runner, plan),
        StrayParameters(runner, plan.optimization),
        NonFinite(runner),
        WrittenWeights(runner),
    ]
    if len(runner.devices) > 1:
        checks.append(DivergedState(runner, plan.function))
        checks += [] if quiet else [SerialReplicas(runner, plan.function)]
    traps = [OwnBackward(runner), LeftInEvalMode(runner, plan.optimization), TokenCounts(runner)]
    return checks if quiet else [*checks, InexactStep(runner), *traps]
