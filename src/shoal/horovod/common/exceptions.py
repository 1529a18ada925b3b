"""The two exceptions that `elastic.run` recovers from."""

from shoal.horovod.collectives.engine import PeerLostError as HorovodInternalError

__all__ = ["HorovodInternalError", "HostsUpdatedInterrupt"]


class HostsUpdatedInterrupt(RuntimeError):
    """Raised by `State.commit`, on every rank alike, when workers are to join or leave."""

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__("the job's workers are changing")
        self.skip_sync = skip_sync
