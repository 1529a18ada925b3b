"""The accelerators' libraries, as far as a CPU can show: which is chosen, and how it is called."""

import importlib.resources
import re
import sys
import types
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shoal.common import nccl
from shoal.distributed import process_group
from shoal.distributed.group import Group
from shoal.distributed.layout import Piece
from shoal.distributed.process_group import ProcessGroupTransport
from shoal.distributed.transport import Receive, Send, SetupError
from shoal.errors import ShoalError
from tests.harness import ON_GPU, python, wait_until


@pytest.mark.skipif(ON_GPU, reason="it stands in for the real library")
def test_a_network_error_that_kills_nobody_costs_one_attempt(lab, calm):
    command = lab.script("import fake_nccl, torch, unforeseen\nunforeseen.main()\n")
    trial = lab.start(command, workers=2, env={"SHOAL_TRANSPORT": "gloo", "SHOAL_OVERLAP": "1"})
    assert trial.result() == calm(python("unforeseen.py"))["hash"]
    assert (trial.scratch / "once-network error").exists()
    assert (trial.transports(), len(trial.trace("start"))) == ({"nccl"}, 2)
    assert len(trial.trace("abort")) >= 2


def test_torch_still_has_the_private_calls():
    """Torch's stubs declare the classes that this build lacks."""
    native = torch._C._distributed_c10d
    options = dist.ProcessGroupGloo._Options
    for owner, names in (
        (native.Backend, "_start_coalescing _end_coalescing supports_coalescing abort"),
        (options, "_devices _timeout _threads"),
        (dist.Backend, "_plugins"),
        (dist.distributed_c10d._DistributedBackendOptions, "store group_rank group_size group_id"),
    ):
        assert [name for name in names.split() if not hasattr(owner, name)] == []
    stubs = (importlib.resources.files("torch") / "_C/_distributed_c10d.pyi").read_text()
    for name, needed in (("NCCL", "blocking: int"), ("XCCL", "class Options(Backend.Options)")):
        (declared,) = re.findall(
            rf"^class ProcessGroup{name}\(Backend\):\n(?: .*\n|\n)+", stubs, re.M
        )
        assert needed in declared
        assert re.search(r"store: Store,\s+rank: int,\s+size: int,\s+options: Options", declared)


@pytest.fixture
def libraries(monkeypatch):
    """A stand-in for each, by its name."""
    made = {name: mock.Mock(name=name) for name in ("nccl", "xccl", "hccl")}
    monkeypatch.setattr(dist, "ProcessGroupNCCL", made["nccl"], raising=False)
    monkeypatch.setattr(dist, "ProcessGroupXCCL", made["xccl"], raising=False)
    monkeypatch.setitem(sys.modules, "habana_frameworks.torch.distributed.hccl", mock.Mock())
    plugin = dist.Backend._BackendPlugin(made["hccl"], True)
    monkeypatch.setitem(dist.Backend._plugins, "HCCL", plugin)
    monkeypatch.setattr(torch.accelerator, "set_device_index", mock.Mock())
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: torch.ones(1))
    monkeypatch.setattr(process_group.os, "environ", {})
    return made


def connect(kind):
    group = Group(0, 1, [], lambda *_: None)
    return ProcessGroupTransport(group, frozenset(), types.SimpleNamespace(type=kind), "127.0.0.1")


@pytest.mark.parametrize(("kind", "name"), [("cuda", "nccl"), ("xpu", "xccl"), ("hpu", "hccl")])
def test_each_device_has_its_own_library(libraries, kind, name):
    connect(kind).close()
    assert [used for used, library in libraries.items() if library.called] == [name]
    wait_until(lambda: libraries[name].return_value.abort.called)
    assert torch.accelerator.set_device_index.call_count == 2  # Once in each thread.


def test_a_receive_outwaits_a_peer_that_computes_for_a_day(libraries):
    connect("cuda")
    assert libraries["nccl"].call_args.args[-1]._timeout > timedelta(days=1)

    over_gloo, values = connect("cpu"), torch.ones(1)
    over_gloo._backend = backend = mock.Mock(supports_coalescing=False)
    over_gloo.swap([], [Receive(1, None, Piece(0, 4, values.dtype), values)])()
    assert backend.recv.return_value.wait.call_args.args[0] > timedelta(days=1)


def test_torchs_cache_is_emptied_before_nccl_allocates(libraries, monkeypatch):
    made_by_then = []
    monkeypatch.setattr(
        torch.cuda, "empty_cache", lambda: made_by_then.append(libraries["nccl"].called)
    )
    connect("cuda")
    assert (made_by_then, libraries["nccl"].called) == ([False], True)


def test_a_device_without_a_library_is_named():
    with pytest.raises(ShoalError, match="cannot exchange tensors on mps"):
        connect("mps")


def test_a_communicator_that_fails_to_connect_is_aborted(libraries):
    backend = libraries["nccl"].return_value
    backend.eager_connect_single_device.side_effect = RuntimeError("no such card")
    with pytest.raises(SetupError, match="no such card"):
        connect("cuda")
    wait_until(lambda: backend.abort.called)


def test_without_groups_a_send_never_waits_behind_a_later_receive(libraries):
    transport, backend = connect("hpu"), libraries["hccl"].return_value
    transport._rank, backend.supports_coalescing, values = 1, False, torch.ones(1)
    receives = [Receive(peer, None, Piece(0, 4, values.dtype), values) for peer in (2, 0)]
    transport.swap([Send(2, values), Send(0, values)], receives)
    calls = [(name, arguments[1]) for name, arguments, _ in backend.method_calls[-4:]]
    assert calls == [("recv", 0), ("send", 0), ("send", 2), ("recv", 2)]


@pytest.mark.parametrize("file", ["own", "site", None])
def test_a_sites_settings_stand(libraries, tmp_path, monkeypatch, file):
    environment = process_group.os.environ
    environment.update(NCCL_CONF_FILE=str(tmp_path / "own"), SLURM_JOB_ID="7")
    monkeypatch.setattr(nccl, "_SITE_FILE", tmp_path / "site")
    (tmp_path / (file or "other")).write_text("# Ours.\nNCCL_SOCKET_IFNAME=ib\nNCCL_HOSTID=x\n")
    connect("cuda")
    assert environment.get(nccl.INTERFACE) == (None if file else "=lo")
    host = nccl.host_of_a_slurm_job()
    assert host == {} if file else host[nccl.HOST_ID].endswith("-7")
