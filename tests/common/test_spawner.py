import os
import signal

from shoal.common.spawn.client import Spawner
from shoal.common.spawn.protocol import Ended, Ready


def test_a_signal_right_behind_the_start_is_not_lost(tmp_path):
    command = ("sleep", "20")
    spawner = Spawner(command, str(tmp_path))
    assert spawner.receive() == Ready()
    for key in range(50):
        spawner.spawn(key, command, dict(os.environ), [1, 2])
        spawner.signal(key, signal.SIGTERM)
        assert spawner.receive() == Ended(key, -signal.SIGTERM)
    spawner.close()
