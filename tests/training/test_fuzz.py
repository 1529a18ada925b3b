"""Damaged control messages are refused, and harm nothing."""

import contextlib
import random

import msgspec
import pytest

from shoal.common.control import messages, wire
from shoal.common.control.connection import Connection, wait_at_most
from shoal.common.job.status import JobStatus
from shoal.common.job.term import Process, Term
from tests.acts import gate
from tests.harness import python

STANDING = messages.ReplicaStatus(failure=messages.Failure("a", "b", "c", fatal=False))
FINDINGS = messages.Findings(1, (messages.Fault(1, messages.Obstacle.REFUSED),))
SAMPLES = [
    messages.Hello(7, 99, 1, "node", Process(1, 2.0, "m")),
    messages.WorkerReport(7, 99, 1, (messages.ReplicaReport(1, STANDING),), findings=FINDINGS),
    messages.Orders(1, (messages.ReplicaOrder(1),), messages.Probe(1, "h", {1: ("h", 1)})),
    messages.Welcome(1, Term(1, "job", hosts=("h",)), "copy"),
    messages.Heartbeat(JobStatus(name="job")),
    messages.Output("out", "text"),
    messages.GetStatus(),
]
ANY = messages.Hello | messages.Request | messages.FromAgent | messages.ToAgent


def mutate(chance):
    body = bytearray(msgspec.msgpack.encode(chance.choice(SAMPLES)))
    for _ in range(chance.randint(1, 4)):
        at = chance.randrange(len(body) + 1)
        # Among them: the longest string, array and map, an extension, and deep nesting.
        odd = (
            b"\xdb\xff\xff\xff\xff",
            b"\xdd\xff\xff\xff\xff",
            b"\xdf\x7f\xff\xff\xff",
            b"\xc7\xff",
        )
        piece = chance.choice((*odd, b"\x91" * 5000, b"", chance.randbytes(1), chance.randbytes(9)))
        body[at : at + chance.choice((0, 1, 1, 8, len(body)))] = piece
    return bytes(body)


def test_the_parser_returns_a_message_or_refuses():
    chance, parsed = random.Random(0), 0
    for _ in range(50_000):
        with contextlib.suppress(wire.ProtocolError):
            assert isinstance(wire.parse(mutate(chance), ANY), messages.Message)
            parsed += 1
    assert 0 < parsed < 25_000


def test_an_oversized_message_is_refused_by_its_length_alone():
    with pytest.raises(wire.ProtocolError, match="over the limit"):
        wire.body_size(wire.LENGTH.pack(wire.CONTROL_LIMIT + 1), wire.CONTROL_LIMIT)


def test_a_running_job_shrugs_them_off(lab, calm):
    trial = lab.start(python("classifier.py"), [gate("fuzzed", step=2, rank=0)], workers=2)
    trial.wait_for_act("gate")
    folder, chance = trial.job.folder, random.Random(1)
    for _ in range(500):
        address, token = folder.read_term().addresses[0], folder.read_record().token
        with contextlib.closing(Connection.dial(address, token, wait_at_most(30))) as connection:
            body = mutate(chance)
            connection.write(wire.LENGTH.pack(chance.choice((len(body), 1 << 60))) + body)
            with contextlib.suppress(ConnectionError):
                connection.receive(object)
    trial.open_gate("fuzzed")
    assert trial.result() == calm(python("classifier.py"))["hash"]
    assert trial.sizes() == [2]
