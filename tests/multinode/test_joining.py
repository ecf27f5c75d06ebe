"""Who may join a launch, and how it ends, with stand-in peers on loopback."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from pytest_ddp._config.launch import Launch
from pytest_ddp._multinode import gate as gate_module
from pytest_ddp._multinode.agent import Agent
from pytest_ddp._multinode.cluster import Cluster
from pytest_ddp._multinode.gate import SPARE_PLACES, Gate
from pytest_ddp._multinode.handshake import Handshake, HandshakeError, await_message
from pytest_ddp._multinode.pickle_guard import PickleGuard, PickleRefused
from pytest_ddp._multinode.proofs import Secret, answer_agent, prove_as_agent
from pytest_ddp._multinode.tunnel import TunnelLost
from pytest_ddp._process.rendezvous import reserve_port
from pytest_ddp._protocol.channel import FRAME_SIZES, NETWORK_FRAME_LIMIT, Channel, NetworkChannel
from pytest_ddp._protocol.cluster import Finish, Heartbeat, Hello, Ready, StreamData, Welcome
from pytest_ddp._protocol.encoding import encode
from pytest_ddp._protocol.processes import Start
from pytest_ddp._protocol.requests import Exit, RunFunction, Setup

PATIENCE = 60
TEXT = "the secret of this launch"
SECRET = Secret(TEXT.encode(), "a launch")
HELLO = Hello(1, "node", {}, [], [], [], None, None, 0)
WELCOME = Welcome("probe")
PICKLED = RunFunction("test", {}, "", [], {}, [], "rank", b"stands for a pickle")


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


@pytest.fixture
def own(pool):
    """Closes what it is given at the end of the test, before the pool waits for its threads."""
    with ExitStack() as stack:
        yield lambda thing: stack.enter_context(closing(thing))


@pytest.fixture
def listener(own):
    listener = own(socket.create_server(("127.0.0.1", 0)))
    listener.settimeout(PATIENCE)
    return listener


@pytest.fixture
def dial(own, listener):
    return lambda: own(socket.create_connection(listener.getsockname(), PATIENCE))


@pytest.fixture
def handshake(own, monkeypatch):
    """Makes one process's `Handshake`. All of a test's have the same free port."""
    port = own(reserve_port()).getsockname()[1]

    def make(rank, *, secret=TEXT, timeout=PATIENCE, **fields):
        monkeypatch.setenv("PYTEST_DDP_SECRET", secret)
        launch = Launch("a launcher", rank, 2, host="127.0.0.1", port=port, job="job")
        return Handshake(replace(launch, **fields), timeout)

    return make


@pytest.fixture
def accept(pool, own):
    """Is process 0 in a thread. The future gives the `Hello` of each agent that has joined."""

    def hellos(handshake):
        return [(own(channel), hello)[1] for hello, _, channel in handshake.accept_agents(WELCOME)]

    return lambda handshake: pool.submit(hellos, handshake)


@pytest.fixture
def join(own):
    def join(handshake, hello=HELLO):
        own(channel := handshake.connect(hello)[1]).send(Ready(True))
        return channel

    return join


def read(connection, size=1 << 16):
    """Return `size` bytes, or what comes before the connection ends."""
    data = b""
    try:
        while len(data) < size and (piece := connection.recv(size - len(data))):
            data += piece
    except ConnectionResetError:
        pass
    return data


def frame(message):
    header, payload = encode(message)
    return FRAME_SIZES.pack(len(header), len(payload)) + header + payload


@pytest.mark.parametrize("secret", [TEXT, "", "caf\udce9"])
def test_processes_with_one_secret_meet(handshake, accept, join, secret):
    joined = accept(handshake(0, secret=secret))
    join(handshake(1, secret=secret))
    assert joined.result(PATIENCE) == [HELLO]


@pytest.mark.parametrize("difference", [{"secret": "another"}, {"secret": ""}, {"job": "another"}])
def test_a_stranger_cannot_join_and_keeps_nobody_out(handshake, accept, join, difference):
    joined = accept(first := handshake(0, size=3))
    join(handshake(2, size=3), last := replace(HELLO, rank=2))  # So process 0 is listening.
    stranger = handshake(1, size=3, **difference)
    assert stranger._try(stranger.launch.port, replace(HELLO, node="stranger")) is None
    join(handshake(1, size=3))
    assert joined.result(PATIENCE) == [last, HELLO]
    assert "the same PYTEST_DDP_SECRET" in first.advice_on_secret
    assert "the same PYTEST_DDP_SECRET" in stranger.advice_on_secret


@pytest.mark.parametrize(
    "answer",
    [lambda reply: frame(WELCOME), lambda reply: reply[32:]],
    ids=["a welcome", "the agent's own proof"],
)
def test_an_agent_tells_an_impostor_nothing(handshake, listener, pool, own, answer):
    port = listener.getsockname()[1]
    attempt = pool.submit(handshake(1)._try, port, HELLO)
    impostor = own(listener.accept()[0])
    impostor.settimeout(PATIENCE)
    impostor.sendall(bytes(32))
    reply = read(impostor, 64)
    impostor.sendall(answer(reply))
    assert attempt.result(PATIENCE) is None
    assert len(reply) == 64
    assert TEXT.encode() not in reply
    assert read(impostor) == b""


def test_a_proof_holds_for_one_challenge_and_one_port(listener, dial, pool, own):
    pool.submit(prove_as_agent, dial(), SECRET, PATIENCE)
    connection, port = own(listener.accept()[0]), listener.getsockname()[1]
    connection.settimeout(PATIENCE)
    connection.sendall(challenge := bytes(range(32)))
    reply = read(connection, 64)
    connection.close()
    assert answer_agent(SECRET, port, challenge, reply)
    assert answer_agent(SECRET, port, bytes(32), reply) is None
    assert answer_agent(SECRET, port + 1, challenge, reply) is None


def test_the_open_store_and_the_ports_say_nothing_of_the_secret(
    handshake, accept, join, monkeypatch
):
    held = {}
    store = SimpleNamespace(
        set=lambda key, value: held.update({key: value.encode()}),
        get=held.get,
        check=lambda keys: keys[0] in held,
    )
    monkeypatch.setattr(Handshake, "_store", lambda self: store)
    for secret in (TEXT, ""):
        held.update(dict.fromkeys(held, b"no port"))
        joined = accept(handshake(0, secret=secret, has_store=True))
        join(handshake(1, secret=secret, has_store=True))
        assert joined.result(PATIENCE) == [HELLO]
    assert len(held) == 1
    held.update(dict.fromkeys(held, b"99999"))
    assert next(handshake(1, has_store=True)._published_ports()) == 0
    assert handshake(0, port=0)._ports() == handshake(0, port=0, secret="")._ports()


@pytest.mark.parametrize(
    ("rank", "reason"),
    [(1, "process 1 has already joined"), (0, "1 to 2, not for 0"), (3, "1 to 2, not for 3")],
)
def test_a_rank_joins_once(handshake, accept, join, rank, reason):
    joined = accept(handshake(0, size=3))
    join(handshake(1, size=3))
    with pytest.raises(HandshakeError, match=reason):
        join(handshake(rank, size=3), replace(HELLO, rank=rank, node="second"))
    join(handshake(2, size=3), last := replace(HELLO, rank=2))
    assert joined.result(PATIENCE) == [HELLO, last]


def test_a_strangers_frame_is_not_read(listener, dial, own):
    gate, stranger = own(Gate(listener, SECRET, 1)), dial()
    stranger.sendall(FRAME_SIZES.pack(1 << 60, 0) + bytes(1000))
    assert [gate.admit(PATIENCE), gate.admit(PATIENCE)] == [None, None]
    assert gate.saw_wrong_proof
    assert len(read(stranger)) == 32  # It has had the challenge, and no proof.


def test_a_silent_stranger_is_closed(listener, dial, own, monkeypatch):
    monkeypatch.setattr(gate_module, "PROOF_TIMEOUT", -1)
    gate, stranger = own(Gate(listener, SECRET, 1)), dial()
    assert [gate.admit(PATIENCE), gate.admit(0)] == [None, None]
    assert len(read(stranger)) == 32


def test_a_crowd_of_strangers_makes_room_for_an_agent(listener, dial, own, pool):
    gate, crowd = own(Gate(listener, SECRET, 1)), []
    for _ in range(SPARE_PLACES + 1):
        crowd.append(dial())
        assert gate.admit(PATIENCE) is None
    proved = pool.submit(prove_as_agent, dial(), SECRET, PATIENCE)
    own(next(filter(None, (gate.admit(PATIENCE) for _ in range(PATIENCE)))))
    assert proved.result(PATIENCE)
    assert len(read(crowd[0])) == 32


@pytest.fixture
def served(own, pool, listener):
    """Runs an agent whose ranks never start. Gives process 0's socket and the agent's future."""
    ours, theirs = map(own, socket.socketpair())
    ours.settimeout(PATIENCE)

    class Server:
        channel = own(socket.socket(type=socket.SOCK_DGRAM))

        def check(self):
            return True

    sources = SimpleNamespace(
        best=lambda: SimpleNamespace(server=Server()), prepare=lambda rank, environ: False
    )
    ours.sendall(frame(Heartbeat()))
    return ours, pool.submit(Agent(sources, 1, listener).serve, NetworkChannel(theirs), PATIENCE)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (FRAME_SIZES.pack(NETWORK_FRAME_LIMIT, 1), f"the limit is {NETWORK_FRAME_LIMIT}"),
        (FRAME_SIZES.pack(4, 0) + b"null", "NoneType, which is no message"),
        (FRAME_SIZES.pack(1, 0) + b"{", "JSONDecodeError"),
    ],
    ids=["too large", "no message", "no JSON"],
)
def test_a_bad_frame_ends_the_connection_after_the_proof_too(served, data, problem):
    process_0, agent = served
    process_0.sendall(data)
    with pytest.raises(TunnelLost, match=problem):
        agent.result(PATIENCE)


@pytest.mark.parametrize("descriptor", [2, 3])
def test_an_agents_rank_is_given_no_pickle(served, descriptor):
    process_0, agent = served
    process_0.sendall(frame(Start("rank", None, {}, "", 4)))
    process_0.sendall(frame(StreamData(f"rank {descriptor}", frame(PICKLED))))
    process_0.shutdown(socket.SHUT_WR)
    with pytest.raises(PickleRefused, match="19 bytes of pickled code, which it refuses"):
        agent.result(PATIENCE)


@pytest.mark.parametrize("step", [1, 7, 16, 10_000])
def test_a_pickle_is_found_however_the_bytes_are_split(step):
    guard = PickleGuard()

    def feed(data):
        for start in range(0, len(data), step):
            guard.check(data[start : start + step])

    feed(frame(Setup("test", "")) + frame(Exit()))
    with pytest.raises(PickleRefused):
        feed(frame(Exit()) + frame(PICKLED)[: FRAME_SIZES.size])


@pytest.mark.parametrize("is_finalized", [False, True])
def test_an_agent_finalizes_mpi_before_process_0_has_exited(served, monkeypatch, own, is_finalized):
    (process_0, agent), (waiting, finalizing) = served, map(own, socket.socketpair())
    mpi = SimpleNamespace(
        Is_initialized=lambda: True,
        Is_finalized=lambda: is_finalized,
        Finalize=lambda: finalizing.sendall(b"!"),
    )
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", mpi)
    process_0.sendall(frame(Finish(5)))
    assert read(process_0).endswith(frame(Finish(5)))
    if not is_finalized:
        assert Channel(waiting).is_readable(PATIENCE)
        assert not agent.done()
    process_0.close()
    assert agent.result(PATIENCE) == 5
    finalizing.close()
    assert read(waiting) == (b"" if is_finalized else b"!")


def test_the_bridge_is_reaped_and_the_agent_is_kept_waiting(handshake, join, pool, own, tmp_path):
    def confirm_the_end(handshake):
        channel = join(handshake)
        while isinstance(message := await_message(channel, PATIENCE), Heartbeat):
            pass
        channel.send(message)
        return channel, message

    cluster = Cluster(handshake(0), SimpleNamespace(basetemp=tmp_path))
    agent = pool.submit(confirm_the_end, handshake(1))
    try:
        cluster.assemble()
        bridge, handed_back = psutil.Process(cluster._bridge.pid), cluster.sources[0].server.channel
    finally:
        cluster.finish(5)
    channel, message = agent.result(PATIENCE)
    held = own(socket.socket(fileno=handed_back.fds.pop()))
    assert message == Finish(5)
    assert not bridge.is_running()  # A zombie would count as running.
    while channel.is_readable(0) and not channel.at_eof:
        channel.pump()
    assert not channel.at_eof
    held.close()  # As when process 0 exits.
    assert read(channel._socket) == b""
