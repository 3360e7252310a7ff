"""Works out which classes a label map's file defines, what they are called, and what is ignored.

Projects that use the official layout follow different conventions. A rule here applies only if
the file allows no other reading, and leaves a note for the user. Otherwise it raises `UsageError`.
"""

import warnings
from collections import Counter
from collections.abc import Iterable

from dpengine.errors import UsageError
from dpengine.lidar.class_names import is_common_class, is_unlabelled, is_vague
from dpengine.lidar.label_yaml import LabelFile

_IGNORE_MARKS = (255, 65535)


def listed(ids: Iterable[int]) -> str:
    return ", ".join(map(str, ids))


class Interpretation:
    """The arguments of `LabelMap.of` for a file, and notes on how they were found.

    Below, a `number` is a class as the file numbers it.
    """

    def __init__(self, file: LabelFile) -> None:
        self.notes: list[str] = []
        self._file = file
        self._stated = file.learning_ignore or {}
        self._members = self._group_raw_ids()
        self._reasons = self._marked_as_ignored()
        self._choose_written_ids()
        self._label_keys = self._find_label_keys()
        self._labels = {
            n: file.labels[key] for n, key in self._label_keys.items() if key in file.labels
        }
        self._names = self._labels | self._own_names()
        self._ignore_by_name()
        self._check_ignored_numbers()
        self._settle_class_0()

        scored = {self._name(n): n for n in self._scored()}
        self.classes = {name: self._stored_ids(n) for name, n in scored.items()}
        self.ignored = [raw for n in sorted(self._reasons) for raw in self._stored_ids(n)]
        self.colors = {name: color for name, n in scored.items() if (color := self._color(n))}
        self.notes[:0] = [
            f"The file's {self._called(n)} is ignored, because {reason}."
            for n, reason in sorted(self._reasons.items())
        ]

    def _group_raw_ids(self) -> dict[int, list[int]]:
        members: dict[int, list[int]] = {}
        for raw in sorted(self._file.learning_map, key=lambda raw: raw % 2**16):
            members.setdefault(self._file.learning_map[raw], []).append(raw)
        if empty := sorted({*self._file.learning_map_inv, *self._stated} - set(members)):
            self.notes.append(f"Classes without raw ids are left out: {listed(empty)}.")
        return dict(sorted(members.items()))

    def _marked_as_ignored(self) -> dict[int, str]:
        """The reason for each class that is ignored whatever its name."""
        reasons = {}
        for number in self._members:
            key = self._file.ignore_keys.get(number)
            if key and self._stated.get(number) is False:
                raise UsageError(
                    f"`{key}` ignores class {number}, but learning_ignore has `{number}: False`. "
                    "Remove one of them."
                )
            if number in self._stated:
                if self._stated[number]:
                    reasons[number] = "learning_ignore says so"
            elif key:
                reasons[number] = f"{key} says so"
            elif number < 0 or (number in _IGNORE_MARKS and number - 1 not in self._members):
                name = self._file.labels.get(number)
                if name and not is_vague(name) and number > 0 and self._members[number] == [number]:
                    raise _undecided(f"class {number} ({name})", number)
                reasons[number] = "that number usually means so"
        return reasons

    def _choose_written_ids(self) -> None:
        """Puts first the id that each class is written as. It must read back as that class."""
        file = self._file
        named = {file.learning_map.get(raw): raw for raw in file.named_ids.values()}
        uses = Counter(file.learning_map_inv.values())
        for number, ids in self._members.items():
            raw = file.learning_map_inv.get(number, named.get(number, ids[0]))
            # Some maps have an id for predictions only, such as 251 for "moving".
            is_spare = raw in file.labels and raw not in file.learning_map and uses[raw] == 1
            if raw in ids or (is_spare and raw != number):
                ids[:] = [raw, *(other for other in ids if other != raw)]
            elif number not in self._reasons:
                self.notes.append(
                    f"The file's class {number} is written as {ids[0]}, because the {raw} of "
                    "learning_map_inv would not read back as that class."
                )

    def _find_label_keys(self) -> dict[int, int]:
        """Where `labels` names each class: under its first raw id, or under its own number."""
        labels, learning_map = self._file.labels, self._file.learning_map
        by_id = {number: ids[0] for number, ids in self._members.items()}
        needed = self._needing_names()
        names_every_id = all(raw in labels for n in needed for raw in self._members[n])
        if (names_every_id and needed) or not self._fits_classes(labels, needed):
            if unmapped := sorted(set(labels) - set(learning_map) - set(by_id.values())):
                self.notes.append(
                    f"Label files may not hold raw ids that have no class: {listed(unmapped)}."
                )
            return by_id
        if all(by_id[n] in labels for n in needed):
            if doubtful := [n for n in needed if by_id[n] != n]:
                number = doubtful[0]
                raise UsageError(
                    f"`labels` may name raw ids or classes, so class {number} is either "
                    f"{labels[by_id[number]]!r} or {labels[number]!r}. Name every raw id of "
                    "learning_map, or call the section `class_names`."
                )
            if by_id.get(0, 0) in labels or 0 not in labels:
                return by_id
        self.notes.append("The keys of `labels` are read as classes, not as raw ids.")
        return {number: number for number in self._members}

    def _own_names(self) -> dict[int, str]:
        """The names from sections that are meant for classes, which go before `labels`."""
        needed = [n for n in self._needing_names() if not is_unlabelled(self._labels.get(n, ""))]
        for section, names in self._file.class_names.items():
            if self._fits_classes(names, needed):
                self.notes.append(f"The classes' names are from `{section}`.")
                return names
            self.notes.append(
                f"`{section}` is not used, as its keys aren't learning_map's classes."
            )
        written = {ids[0]: number for number, ids in self._members.items()}
        return {written[raw]: name for name, raw in self._file.named_ids.items() if raw in written}

    def _needing_names(self) -> list[int]:
        """Class 0 is not among them, because it is ignored if it has no name."""
        return [number for number in self._members if number and number not in self._reasons]

    def _fits_classes(self, names: dict[int, str], needed: list[int]) -> bool:
        numbers = {*self._members, *self._stated, *self._file.learning_map_inv, *_IGNORE_MARKS, 0}
        return bool(names) and set(needed) <= set(names) <= numbers

    def _ignore_by_name(self) -> None:
        for number in self._members.keys() - self._stated.keys() - self._reasons.keys():
            if any(is_unlabelled(names.get(number, "")) for names in (self._names, self._labels)):
                self._reasons[number] = "its name says that it has no label"

    def _check_ignored_numbers(self) -> None:
        """A number to ignore is a class, but its author may have meant the raw id of that value."""
        keys_may_be_raw = self._stated.keys() <= self._file.learning_map.keys()
        stated = dict.fromkeys(filter(self._stated.get, self._stated), "learning_ignore")
        for number, key in (self._file.ignore_keys | stated).items():
            other = self._file.learning_map.get(number, number)
            if other == number or other in self._stated or number in _IGNORE_MARKS:
                continue
            if number in self._members:
                is_doubtful = other in self._reasons and self._has_real_name(number)
            else:
                is_spare_class = number in self._file.learning_map_inv or not keys_may_be_raw
                is_doubtful = other not in self._reasons and not is_spare_class
            if is_doubtful and number >= 0 and other not in self._file.ignore_keys:
                raise UsageError(
                    f"`{key}` may mean {self._called(number)}, or the raw id {number} of "
                    f"{self._called(other)}. It takes classes: correct it, or confirm it with an "
                    f"entry for class {other} in learning_ignore."
                )

    def _settle_class_0(self) -> None:
        """Class 0 is ignored by convention, unless the file has another way to ignore points."""
        if 0 not in self._members or 0 in self._stated or 0 in self._reasons:
            return
        is_real = self._has_real_name(0)
        has_section = self._file.learning_ignore is not None or self._file.ignore_keys
        if any(self._stated.values()) or (is_real and (self._reasons or has_section)):
            return
        holds_unlabelled = any(
            is_unlabelled(self._file.labels.get(x, "")) for x in self._members[0]
        )
        is_doubtful = is_real and not holds_unlabelled
        if self._reasons or (is_doubtful and is_common_class(self._names[0])):
            raise _undecided(self._called(0), 0)
        if is_doubtful:  # such as "background", or "unlabelled" in another language
            warnings.warn(
                f"The label map's {self._called(0)} is ignored, as class 0 is by default. If it is "
                "a real class, give learning_ignore the entry `0: False`; if not, `0: True`.",
                stacklevel=4,
            )
        self._reasons[0] = "class 0 usually is, and no other class is marked"

    def _has_real_name(self, number: int) -> bool:
        return number in self._names and not is_vague(self._names[number])

    def _scored(self) -> list[int]:
        scored = [number for number in self._members if number not in self._reasons]
        for name, uses in Counter(map(self._name, scored)).items():
            if uses > 1:
                raise UsageError(f"two classes are named {name!r}. Rename or merge them.")
        return scored

    def _name(self, number: int) -> str:
        if number not in self._names:
            raise UsageError(f"`labels` needs a name for id {self._label_keys[number]}.")
        return self._names[number]

    def _called(self, number: int) -> str:
        name = self._names.get(number)
        return f"class {number} ({name})" if name else f"class {number}"

    def _stored_ids(self, number: int) -> list[int]:
        """A label file's low 16 bits hold a negative id as its complement."""
        return [raw % 2**16 for raw in self._members[number]]

    def _color(self, number: int) -> tuple[int, ...] | None:
        """`color_map` has the keys of `labels`, unless it has some that can only be raw ids."""
        colors = self._file.colors
        is_like_labels = colors.keys() <= self._file.labels.keys()
        return colors.get(self._label_keys[number] if is_like_labels else self._members[number][0])


def _undecided(called: str, number: int) -> UsageError:
    return UsageError(
        f"it doesn't say whether {called} is a real class. Give learning_ignore the entry "
        f"`{number}: False` to learn and score it, or `{number}: True` to ignore it."
    )
