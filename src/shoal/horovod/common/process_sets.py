"""Subsets of the ranks, which run collectives without the others."""

import itertools
import operator
from collections.abc import Iterable

from shoal.errors import UsageError
from shoal.horovod.common import basics

_ids = itertools.count(1)


class ProcessSet:
    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        try:
            self._ranks = tuple(sorted(set(map(operator.index, ranks_or_comm))))
        except TypeError:
            raise UsageError(
                f"a process set takes a list of ranks, not {ranks_or_comm!r}"
            ) from None
        self.process_set_id: int | None = None

    @property
    def ranks(self) -> list[int]:
        return list(self._ranks)

    def size(self) -> int | None:
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> int | None:
        """This process's position in the set, or -1 if it is not a member."""
        if self.process_set_id is None:
            return None
        return self.ranks.index(basics.rank()) if self.included() else -1

    def included(self) -> bool | None:
        return None if self.process_set_id is None else basics.rank() in self.ranks

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"

    def _for_a_request(self) -> tuple[int, ...]:
        if self.process_set_id is None:
            raise UsageError(f"{self} is not in use; pass it to hvd.init or hvd.add_process_set")
        self._check_range()
        if not self.included():
            raise UsageError(f"rank {basics.rank()} is not in {self}; ask included() first")
        return self._ranks

    def _check_range(self) -> None:
        if not self._ranks or self._ranks[0] < 0 or self._ranks[-1] >= basics.size():
            raise UsageError(f"{self} must hold some of the ranks from 0 to {basics.size() - 1}")

    def _register(self) -> None:
        self._check_range()
        if self._ranks in basics.subsets:
            raise UsageError(f"there is a process set of the ranks {self.ranks} already")
        basics.subsets[self._ranks], self.process_set_id = self, next(_ids)

    def _unregister(self) -> None:
        del basics.subsets[self._ranks]
        self.process_set_id = None


class _Everyone(ProcessSet):
    def __init__(self) -> None:
        self.process_set_id = 0

    @property
    def ranks(self) -> list[int]:
        return list(range(basics.size())) if basics.is_initialized() else []

    def _for_a_request(self) -> tuple[int, ...]:
        return ()

    def _register(self) -> None:
        pass


global_process_set: ProcessSet = _Everyone()


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    added._register()
    return added


def remove_process_set(process_set: ProcessSet) -> bool:
    if not process_set.process_set_id:
        return False
    process_set._unregister()
    return True
