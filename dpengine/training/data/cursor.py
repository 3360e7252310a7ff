"""The run's place in its training data."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

from dpengine import _torch_compat as compat
from dpengine.log import logger, plural, warn
from dpengine.parallel.threads.generators import Generators, States, same_states
from dpengine.parallel.world import World
from dpengine.training.data import loaders
from dpengine.training.data.prefetch import Prefetched
from dpengine.training.signals import CutShort

_Group = tuple[list[Any], bool]
"""A step's batches, and whether they end the epoch."""


class DataCursor:
    """Hands out an epoch's batches in groups, and keeps its place from one `fit` to the next."""

    def __init__(self, generators: Generators, world: World) -> None:
        self.position = 0
        """Batches used in this epoch."""
        self._generators, self._world = generators, world
        self._loader: Any = ()
        self._batches: Iterator[Any] | None = None
        self._taken: _Group | None = None
        self._before_taking: States = []
        self._ahead: Prefetched[_Group] | None = None
        self._last_used: list[Any] = []
        self._exhausted = False
        self._loader_matches_position = False  # it has given only the batches that were used
        self._at_epoch_start: dict[str, Any] | None = None
        self._resumed: dict[str, Any] | None = None

    def rewound(self, states: States) -> States:
        """The random state from before the unused batches were loaded, as a resume needs it."""
        if self._taken:
            return self._before_taking
        return self._ahead.rewound(states) if self._ahead else states

    def use(self, loader: Iterable[Any]) -> None:
        if loader is not self._loader:
            self._loader, self._loader_matches_position = loader, False
            self._close()

    def take(self, count: int, epoch: int) -> _Group:
        """Up to `count` batches. The same again until `advance`."""
        if self._exhausted:
            return [], True
        if self._taken is None:
            self._loader_matches_position = False
            self._before_taking = self.rewound(self._generators.capture())
            try:
                if self._batches is None and not self._ahead:
                    self._batches = self._open(epoch)
                    self._before_taking = self._generators.capture()
                ahead, self._ahead = self._ahead, None
                self._taken = ahead.result() if ahead else self._read(self.position, count)
            except BaseException:
                self._generators.restore(self._before_taking)  # these batches will be loaded again
                raise
        return self._taken

    def read_ahead(self, count: int) -> list[Any]:
        """During a step, fetch the next one's batches, if it can. An error waits for that step."""
        assert self._taken is not None
        group, ends_epoch = self._taken
        is_open = self._batches is not None and not ends_epoch
        if is_open and not self._ahead and loaders.runs_ahead(self._loader):
            load = partial(self._read, self.position + len(group), count)
            self._ahead = Prefetched(load, self._generators)
        return self._ahead.result()[0] if self._ahead and not self._ahead.has_failed else []

    def advance(self) -> None:
        """Count the batches last taken as used, once their step is complete."""
        assert self._taken is not None
        group, self._exhausted = self._taken
        self.position += len(group)
        self._last_used = group[-1:]
        self._taken = None
        self._loader_matches_position = self._exhausted or self.position != loaders.length_of(
            self._loader
        )

    def end_epoch(self) -> None:
        self._loader_matches_position |= self._taken is not None
        self.position, self._exhausted, self._last_used = 0, False, []
        self._at_epoch_start = None
        self._close()

    def state_dict(self) -> dict[str, Any]:
        has_state = self._loader_matches_position and loaders.is_stateful(self._loader)
        loader = self._resumed or {
            "state": self._loader.state_dict() if has_state else None,
            "shufflers": self._shufflers(),
            "parts": loaders.part_states(self._loader),
            "length": loaders.length_of(self._loader),
            "last_used": loaders.fingerprint(self._last_used) if self._last_used else None,
        }
        place = {"position": self.position, "exhausted": self._exhausted}
        return {**place, "at_epoch_start": self._at_epoch_start, "loader": loader}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position, self._exhausted = state["position"], state["exhausted"]
        self._at_epoch_start, self._resumed = state["at_epoch_start"], state["loader"]
        self._close()

    def _read(self, position: int, count: int) -> _Group:
        assert self._batches is not None
        batches, self._batches = self._batches, None  # one that has raised is of no more use
        group = list(islice(batches, count))
        ended = len(group) < count
        if not ended and position + count == loaders.length_of(self._loader):
            # A length is only a promise, and a streaming data set's may be wrong.
            more = list(islice(batches, 1))
            batches, ended = chain(more, batches), not more
        self._batches = batches
        return group, ended

    def _close(self) -> None:
        self._batches = self._taken = self._ahead = None

    def _open(self, epoch: int) -> Iterator[Any]:
        batches = self._open_at_position(epoch)
        self._resumed = None  # only now, because a signal may end the passing over
        return batches

    def _open_at_position(self, epoch: int) -> Iterator[Any]:
        loader, resumed = self._loader, self._resumed
        loaders.set_epoch(loader, epoch)
        has_state = bool(resumed and resumed["state"] is not None and loaders.is_stateful(loader))
        if resumed:
            self._pick_up(resumed, has_state, epoch)
        if self._at_epoch_start is None or loaders.is_one_shot(loader):
            # Processes must shuffle alike, whatever else each has drawn.
            self._set_random_state(start := self._world.from_main(self._random_state))
            self._at_epoch_start = start
            return iter(loader)  # type: ignore[no-any-return]
        if not self.position:  # the epoch was opened, and no more
            return self._replay(self._at_epoch_start)
        with self._generators.borrowed():
            batches = iter(loader) if has_state else self._replay(self._at_epoch_start)
        prints = {resumed["last_used"], loaders.fingerprint(self._last_used)} if resumed else set()
        if not has_state and self._last_used and len(prints - {None}) > 1:
            warn(
                "The run does not continue exactly as it would have: the loader gives other "
                "batches than it did. If it keeps random state of its own, give it a state_dict."
            )
        return batches

    def _pick_up(self, resumed: dict[str, Any], has_state: bool, epoch: int) -> None:
        """Bring a new loader to where the saved one was, apart from its place in the epoch."""
        if reason := loaders.obstacle_to_resuming(self._loader, has_state, self.position):
            warn(f"The run may not continue exactly as it would have: {reason}")
        length = loaders.length_of(self._loader)
        if length != resumed["length"]:
            warn(
                f"The loader has {length} batches, where the checkpoint's had {resumed['length']}."
            )
        with self._generators.borrowed():
            if has_state:
                self._loader.load_state_dict(resumed["state"])
                if not self.position:
                    self._loader.state_dict()  # torchdata's only now applies it, and draws
            elif epoch:
                loaders.start_persistent_workers(self._loader)
        if not has_state:
            self._set_shufflers(resumed["shufflers"])

    def _replay(self, start: dict[str, Any]) -> Iterator[Any]:
        """Shuffle as the epoch did, and pass over the batches that it has used."""
        self._set_random_state(start)
        batches: Iterator[Any] = iter(self._loader)
        skipped = max(0, self.position - 1) if loaders.can_skip_loading(self._loader) else 0
        if skipped:
            compat.skip_indices(batches, skipped)
        elif self.position > 100:
            logger.info(
                f"Passing over the {plural(self.position, 'batch', 'es')} that this epoch has used"
            )
        before, self._last_used = self._generators.capture(), []
        for batch in islice(batches, self.position - skipped):
            if self._world.own_signal:
                raise CutShort
            self._last_used = [batch]
        if skipped and not same_states(before, self._generators.capture()):
            self._last_used = []  # it was augmented from another state, so it can't be compared
        return batches

    def _random_state(self) -> dict[str, Any]:
        saved = self._resumed and self._resumed.get("parts")
        return {
            "generators": self._generators.capture(),
            "shufflers": self._shufflers(),
            "parts": saved or loaders.part_states(self._loader),
        }

    def _set_random_state(self, state: dict[str, Any]) -> None:
        # An unbroken run loads these too, so that both go on with a pass that an epoch cut short.
        loaders.set_part_states(self._loader, state.get("parts", []))
        self._generators.restore(state["generators"])
        self._set_shufflers(state["shufflers"])

    def _shufflers(self) -> list[Any]:
        return [generator.get_state() for generator in loaders.own_generators(self._loader)]

    def _set_shufflers(self, states: list[Any]) -> None:
        for generator, state in zip(loaders.own_generators(self._loader), states, strict=False):
            generator.set_state(state)
