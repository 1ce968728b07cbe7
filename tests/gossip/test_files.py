"""A file that is to be scored, on its way over one link after another."""

from random import Random

import pytest

from moniqua.errors import PeerError
from moniqua.gossip.scoring.files import MAX_FILE_BYTES, Files
from moniqua.v1.peer_pb2 import Call, Piece


class Wire:
    """Stands for the link from a node that wants a file to one that holds it."""

    def __init__(self, call=None, data=b""):
        self.closed, self.sent = False, []
        self.holder = Files()
        if call:
            self.holder.keep(call, data, 0)

    def send(self, frame):
        self.sent.append(frame.piece)

    def serve(self, files, pieces=1000, now=0):
        """Answer so many requests. Returns what the last piece completed."""
        back, result = Wire(), None
        while self.sent and pieces:
            self.holder.hear(back, self.sent.pop(0), now)
            result, pieces = files.hear(self, back.sent.pop(), now), pieces - 1
        return result


def a_file(size, number=1):
    return Call(id=number, size=size), Random(size).randbytes(size)


@pytest.mark.parametrize("size", [1, 1 << 14, (1 << 16) + 1, 300_000])
def test_a_file_arrives_whole_and_can_be_passed_on(size):
    (call, data), first, second = a_file(size), Files(), Files()
    first.offered(call, wire := Wire(call, data), 0)
    assert len(wire.sent) <= 4 and wire.serve(first) == (call, data)
    wire.holder = first
    second.offered(call, wire, 0)
    assert wire.serve(second) == (call, data)


def test_another_holder_takes_over_where_a_lost_one_stopped():
    (call, data), files = a_file(300_000), Files()
    lost, other = Wire(call, data), Wire(call, data)
    for wire in (lost, other):
        files.offered(call, wire, 0)
    assert lost.serve(files, 3) is None and not other.sent
    lost.closed = True
    files.tick(1)
    assert other.sent[0].offset == 3 << 14 and other.serve(files) == (call, data)


def test_a_holder_that_comes_after_the_only_one_was_lost_is_asked():
    (call, data), files = a_file(300_000), Files()
    files.offered(call, lost := Wire(call, data), 0)
    lost.closed = True
    files.tick(1)
    files.offered(call, other := Wire(call, data), 2)
    assert other.serve(files) == (call, data)


def test_files_are_let_go_when_idle_or_crowded_out():
    def served(now):
        files.tick(now)
        for number in (1, 2, 3):
            files.hear(wire, Piece(call=number), now)
        numbers, wire.sent = [piece.call for piece in wire.sent], []
        return numbers

    files, wire = Files(), Wire()
    for number in (1, 2, 3):
        files.keep(*a_file(10, number), 0)
    assert (served(20), served(40), served(80)) == ([2, 3], [2, 3], [])


@pytest.mark.parametrize("size", [0, MAX_FILE_BYTES + 1])
def test_an_offer_outside_the_limits_is_refused(size):
    with pytest.raises(PeerError):
        Files().offered(Call(id=1, size=size), Wire(), 0)
