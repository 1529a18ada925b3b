"""`horovod.run`."""

import pytest

from shoal import horovod


def test_each_ranks_result_comes_back_in_order(lab):
    def train(base, *, factor):
        import horovod.torch as hvd

        hvd.init()
        result = hvd.broadcast_object(base + hvd.rank(), 1) * factor, hvd.rank()
        hvd.shutdown()
        return result

    assert horovod.run(train, (1,), {"factor": 10}, np=2, use_gloo=True) == [(20, 0), (20, 1)]
    assert not list(lab.folder.glob("home/horovod-run-*"))


def test_what_horovodrun_refuses_is_an_error(lab, capfd):
    with pytest.raises(ValueError, match="status 2"):
        horovod.run(print, num_proc=2, hosts="localhost:1")
    assert "-np 2 is more than the 1 slot" in capfd.readouterr().err
