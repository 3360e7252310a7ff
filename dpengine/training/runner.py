"""Running the replicas' forward and backward passes, each on its own thread."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from dpengine.errors import InexactWarning
from dpengine.log import warn
from dpengine.parallel.batch.containers import leaves
from dpengine.parallel.batch.move import cloned, move
from dpengine.parallel.batch.split import Shard
from dpengine.parallel.batchnorm.sync_policy import SyncPolicy
from dpengine.parallel.collectives.across_processes import ScheduleAcross
from dpengine.parallel.collectives.refusal import Refusal
from dpengine.parallel.collectives.schedule import INTERLEAVED_HOOKS, Precedence, Schedule
from dpengine.parallel.collectives.separate import SeparateCollectives
from dpengine.parallel.replica import hazards
from dpengine.parallel.replica.replicas import Replicas
from dpengine.parallel.replica.writes import VersionWatch
from dpengine.parallel.threads.compiled import CompilePolicy
from dpengine.parallel.threads.generators import derive_seed
from dpengine.parallel.threads.serial import ObservedBehavior, RetryStep, SerialPolicy
from dpengine.training.data.sharder import Rounds, Sharder
from dpengine.training.data.staging import Stager
from dpengine.training.losses.report import Report
from dpengine.training.losses.whole_batch import WholeBatchTerms
from dpengine.training.optim.precision import Precision
from dpengine.training.step_functions import Learner, LearnerStep, is_compiled
from dpengine.training.stopwatch import Stopwatch

T = TypeVar("T")

Roots = list[tuple[Tensor, Tensor | float]]
"""The tensors that a backward starts from, each with its gradient."""


class BackwardPlan(NamedTuple):
    """What each replica does in one round's backward."""

    roots: Sequence[Roots]
    shrink: Sequence[Tensor | float] = ()
    """For each replica, a factor for the gradient of the earlier rounds. It may be empty."""
    is_last: bool = True
    whole_batch: WholeBatchTerms | None = None
    whole_batch_roots: Roots | None = None


class BackwardCheck(Protocol):
    def before_backward(self, losses: Sequence[Tensor], replicas: Sequence[int]) -> None: ...


class _Round(NamedTuple):
    step: LearnerStep
    shards: Sequence[Shard]
    """This process's, one for each replica that is not idle."""
    behavior: ObservedBehavior
    policy: SerialPolicy
    all_cores: bool
    compiling: Callable[[], AbstractContextManager[None]]


class ReplicaRunner:
    """Used by training, evaluation and prediction. Its passes must be made inside a `round`."""

    def __init__(
        self,
        replicas: Replicas[Learner],
        split: bool,
        precision: Precision,
        sync_bn: bool,
    ) -> None:
        self.replicas, self.devices, self.precision = replicas, replicas.devices, precision
        self.world = replicas.world
        self.warn = partial(_warn_once, set())
        """Issues an `InexactWarning`, once for each message."""
        self.sharder = Sharder(self.world, split, self.warn)
        self.sync_bn = SyncPolicy(replicas.master.model, sync_bn, self.world, self.warn)
        self.compile_policy = CompilePolicy(len(self.devices))
        self.stager = Stager(self.sharder, replicas.pool, self.devices)
        self.stopwatch = Stopwatch()
        self.expects_replays = False
        """Whether the passes will replay graphs, which takes less time than waking a thread."""
        self.has_own_generators = False
        self.has_edited_a_batch = False
        """Set when a step has edited the loader's own tensors, and not a copy."""
        self.has_called_collectives = False
        """Whether a step has called `all_gather` or `all_sum` since the last `sync`."""
        self._precedence: Precedence = set()
        self._collectives = self._new_collectives()
        self._may_repeat = self.world.width > 1 or self.devices[0].type != "cpu"
        self._behavior: dict[str, ObservedBehavior] = defaultdict(ObservedBehavior)
        self._round: _Round

    def behavior(self, activity: str) -> ObservedBehavior:
        return self._behavior[activity]

    def is_compiled(self, step: LearnerStep) -> bool:
        """Whether several replicas run compiled code."""
        return self.world.width > 1 and (self.replicas.is_compiled or is_compiled(step))

    def hazard(self, step: LearnerStep) -> str | None:
        """Why the replicas must always run this step one at a time, if they must."""
        if self.is_compiled(step) and self.compile_policy.is_always_serial:
            return hazards.COMPILED
        if self.world.width == 1:
            return None
        return self.replicas.hazard or (hazards.OWN_GENERATOR if self.has_own_generators else None)

    def sync(self, step: LearnerStep, rounds: Rounds, may_skip: bool = False) -> None:
        """Bring the clones up to date. Lazy layers get their sizes from the shards."""
        torch.clear_autocast_cache()  # a caller's autocast would keep casts of the old weights
        trials = (partial(self._trial_call, step, shard) for each in rounds for shard in each)
        self.replicas.sync(trials, may_skip)
        self.has_called_collectives = False

    def call(self, step: LearnerStep, replica: int, batch: Any) -> Any:
        """Call the step on a replica, under autocast. The batch must be on its device."""
        with self._autocast(self.devices[replica]):
            return step(self.replicas.modules[replica], batch)

    @contextmanager
    def round(
        self,
        step: LearnerStep,
        shards: Sequence[Shard],
        behavior: ObservedBehavior,
        seed: Sequence[int],
        all_cores: bool = False,
    ) -> Iterator[None]:
        """Shard i draws its random numbers from `seed`, with i added to the last element.

        With `all_cores`, CPU replicas that run one at a time don't divide the cores.
        """
        hazard, is_compiled = self.hazard(step), self.is_compiled(step)
        is_serial = bool(hazard) or (is_compiled and self.compile_policy.is_serial(behavior))
        compiling = partial(self.compile_policy.applied, is_serial) if is_compiled else nullcontext
        own = [index for index, shard in enumerate(shards) if shard.process == self.world.rank]
        seeds = [derive_seed([*seed[:-1], seed[-1] + index]) for index in own]
        policy = SerialPolicy(self.devices, behavior, seeds, forced=is_serial)
        norms = self.replicas.norms
        layers = self.sync_bn.layers_to_sync(norms, len(shards)) if norms else []
        if hazard == hazards.SHARED_BY_HOOKS and any(x.uses_batch_statistics for x in layers):
            self.warn(INTERLEAVED_HOOKS)
        if hazard == hazards.SHARED_WITH_BACKWARD and len(own) > 1 and torch.is_grad_enabled():
            self.warn(hazards.CROSSED_HOOKS)
        if len(shards) > 1 and not behavior.has_run and not is_compiled:
            step = self.sync_bn.watching_for_unsynced(step)
        all_cores |= bool(hazard) and torch.is_grad_enabled()
        collectives, group = self._collectives, self.replicas.group
        collectives.positions, schedule = own, collectives.schedule
        syncing = layers and self.sync_bn.round(layers, self.devices, group, schedule, is_compiled)
        listening = self.world.size > 1 and schedule.listening()
        self._round = _Round(step, [shards[i] for i in own], behavior, policy, all_cores, compiling)
        try:
            with policy, syncing or nullcontext(), listening or nullcontext():
                yield
        finally:
            del self._round
            if schedule.names:  # an unused one serves the next round too
                schedule.release()
                self._collectives = self._new_collectives()
        if schedule.names and collectives.were_called:
            self.has_called_collectives = True
            if hazard == hazards.SHARED_BY_HOOKS and len(own) > 1:
                self.warn(INTERLEAVED_HOOKS)

    def forward(self, read_output: Callable[[Any, Shard], T]) -> list[T]:
        """On each replica's thread: move its shard, call the step, and pass on its output."""
        replicas = range(len(self._round.shards))
        jobs = [partial(self._forward, self._round, read_output, index) for index in replicas]
        is_brief = self.expects_replays and all(shard.staged for shard in self._round.shards)
        return self._parallel_apply(jobs, in_every_process=True, on_caller=is_brief)

    def gather_whole_batch(self, reports: Sequence[Report]) -> WholeBatchTerms | None:
        """Compute the reports' `WholeBatch` terms from all replicas' arguments, in place."""
        kinds = [term.kind for each in reports for value in each.values() for term in value.terms]
        if self.world.size == 1 and "WholeBatch" not in kinds:
            return None
        terms = WholeBatchTerms(reports, self.world)
        if terms.replica is not None:
            device = self.devices[terms.replica]
            self._run_on(terms.replica, partial(self._compute_whole_batch, terms, device))
        return terms if terms.is_in_any_process else None

    def backward(self, plan: BackwardPlan, checks: Sequence[BackwardCheck]) -> None:
        """Each replica runs its own backward. A joint one would run CPU replicas one by one."""
        roots, whole, reducer = plan.roots, plan.whole_batch, self.replicas.reducer
        if whole and whole.replica is not None and plan.whole_batch_roots:
            self._parallel_apply([partial(self._shrink, plan, i) for i in range(len(roots))])
            self._run_on(whole.replica, partial(self._backward_whole_batch, plan, checks))
            roots = [[*own, *whole.gradients(index)] for index, own in enumerate(roots)]
            plan = plan._replace(roots=roots, shrink=())
        # Other replicas' losses depend on a replica through its collectives.
        schedule = self._collectives.schedule
        is_joined = bool(schedule.names) and (any(roots) or self.world.size > 1)
        jobs = [
            partial(self._backward, plan, checks, i, schedule.handles(i) if is_joined else [])
            for i in range(len(roots))
        ]
        if plan.is_last:
            reducer.hand_in_idle(len(jobs))
        self._parallel_apply(jobs, in_every_process=True, on_caller=self.expects_replays)
        if plan.is_last and reducer.was_late:
            raise RetryStep("a gradient arrived after the others of its bucket had been summed")

    def _parallel_apply(
        self,
        jobs: Sequence[Callable[[], T]],
        in_every_process: bool = False,
        on_caller: bool = False,
    ) -> list[T]:
        """Run job i on the thread of replica i."""
        policy, schedule = self._round.policy, self._collectives.schedule
        choose = schedule.choose_with_others if in_every_process else schedule.choose
        if policy.observes:
            jobs = [partial(policy.observed, job) for job in jobs]
        rendezvous = policy.begin_pass(len(jobs), choose)
        # Jobs on one thread can't wait for each other. After the retry, each has its own.
        if on_caller := on_caller and not (schedule.names and self._collectives.were_called):
            rendezvous.collectives = Refusal(RetryStep)
        elif in_every_process:  # a WholeBatch function already has all the samples
            rendezvous.collectives = self._collectives
        # Otherwise autograd would hand any backward to its own thread for the device.
        with torch.autograd.set_multithreading_enabled(False), self._round.compiling():
            results = self.replicas.pool.run(
                jobs, self.devices, rendezvous, self._round.all_cores, on_caller
            )
        policy.end_pass(rendezvous)
        if schedule.names and in_every_process:
            schedule.choose_with_others({})  # follow the collectives that others still need
        if policy.race:
            raise RetryStep(policy.race)
        if name := schedule.misordered:
            raise RetryStep(
                f"replicas reached {name} and other layers in different orders. Call those "
                "layers in one order"
            )
        return results

    def _new_collectives(self) -> SeparateCollectives:
        order, world = self._precedence, self.world
        schedule = ScheduleAcross(order, world) if world.size > 1 else Schedule(order)
        return SeparateCollectives(schedule, self.devices[0], self.warn)

    def _run_on(self, replica: int, job: Callable[[], object]) -> None:
        self._parallel_apply([*[lambda: None] * replica, job])

    def _forward(self, round_: _Round, read_output: Callable[[Any, Shard], T], replica: int) -> T:
        device, shard, behavior = self.devices[replica], round_.shards[replica], round_.behavior
        staged = shard.staged() if shard.staged else None
        batch = move(shard.batch if staged is None else staged, device)
        if is_copied := behavior.edits_batches or not behavior.has_run:
            batch = cloned(batch)  # the step may have to be repeated
        watch = VersionWatch(leaves(batch)) if is_copied or self._may_repeat else None
        try:
            with self._autocast(device):
                output = round_.step(self.replicas.modules[replica], batch)
        finally:
            if watch and (edited := set(map(id, watch.written()))):
                behavior.edits_batches = True
                self.has_edited_a_batch |= not edited.isdisjoint(map(id, leaves(shard.batch)))
        return read_output(output, shard)

    def _backward(
        self,
        plan: BackwardPlan,
        checks: Sequence[BackwardCheck],
        replica: int,
        handles: Sequence[Tensor],
    ) -> None:
        self._shrink(plan, replica)
        losses, grads = _unzip(plan.roots[replica])
        for check in checks:
            check.before_backward(losses, [replica])
        grads += [handle.detach() for handle in handles]
        self.replicas.reducer.backward(replica, [*losses, *handles], grads, plan.is_last)

    def _shrink(self, plan: BackwardPlan, replica: int) -> None:
        if plan.shrink:
            self.replicas.reducer.scale(replica, plan.shrink[replica])

    def _compute_whole_batch(self, terms: WholeBatchTerms, device: torch.device) -> None:
        with self._autocast(device):
            terms.compute(device)

    def _backward_whole_batch(self, plan: BackwardPlan, checks: Sequence[BackwardCheck]) -> None:
        everyone = range(len(self.devices))
        losses, grads = _unzip(plan.whole_batch_roots or [])
        for check in checks:
            check.before_backward(losses, everyone)
        # The function may have used a part of its replica's graph that other terms need too.
        torch.autograd.backward(losses, grads, retain_graph=True)
        self.replicas.reducer.collect()

    def _trial_call(self, step: LearnerStep, shard: Shard) -> None:
        self.call(step, 0, cloned(move(shard.batch, self.devices[0])))

    def _autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        if not (dtype := self.precision.dtype):
            return nullcontext()
        # Threads share the cache of cast weights and clear it for each other, at random moments.
        return torch.autocast(device.type, dtype, cache_enabled=len(self.devices) == 1)


def _unzip(roots: Roots) -> tuple[list[Tensor], list[Tensor]]:
    grads = [g if isinstance(g, Tensor) else torch.full_like(loss, g) for loss, g in roots]
    return [loss for loss, _ in roots], grads


def _warn_once(said: set[str], message: str) -> None:
    if message not in said:
        said.add(message)
        warn(message, InexactWarning)
