"""Finding the way between the hosts, through the job's store, before gloo tries to.

Left to itself, gloo listens on whatever the host's name resolves to, which often is the loopback address. It then
fails obscurely on some ranks, and waits for its whole timeout on the others.
"""

import json
import os
import socket
import time
import uuid
from contextlib import closing, suppress
from datetime import timedelta
from ipaddress import ip_address
from typing import NamedTuple

import psutil
import torch.distributed as dist

from lightning_safety.compat.torch.store import store_host
from lightning_safety.diagnosis.ranks import name_ranks

INTERFACE = "GLOO_SOCKET_IFNAME"
CONNECT_SECONDS = 15
MOST_TRIED = 16  # ranks that each rank connects to; up to so many hosts, every link is tried both ways
_POLL_SECONDS = 0.005


class _Listener(NamedTuple):
    host: str
    rank: int
    interface: str
    address: str
    port: int


def meet(address: str, port: int, rank: int, size: int, timeout: timedelta, uses_gloo: bool) -> dist.Store:
    """A store for the job's default process group, once all ranks have come."""
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
    store, *_ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
    store = fresh_store(store, rank, size, timeout)
    if uses_gloo:
        choose_interface(store, rank, size, timeout)
    return store


def fresh_store(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """A part of the store that nobody has used. All ranks call this.

    torchrun's store outlives its workers, with all their keys, and its nodes need not agree on the number of restarts.
    So each rank draws a new ticket, and rank 0, which is alive, answers every ticket with the name of the part.
    """
    store = dist.PrefixStore("lightning_safety", store)
    if rank:
        key = f"answer/{store.add('tickets', 1)}"
        store.wait([key], timeout)
        part = dist.PrefixStore(store.get(key).decode(), store)
        part.set(f"came/{rank}", "")
        part.add("ranks", 1)
        return part
    name, deadline = uuid.uuid4().hex, time.monotonic() + timeout.total_seconds()
    part, answered = dist.PrefixStore(name, store), max(0, store.add("tickets", 0) - size)
    while (came := part.add("ranks", 0) + 1) < size:
        if time.monotonic() > deadline:
            absent = [other for other in range(1, size) if not part.check([f"came/{other}"])]
            raise dist.DistStoreError(
                f"Timed out after {timeout.total_seconds():.0f} seconds waiting for clients. {came}/{size} clients "
                f"joined; never arrived: {name_ranks(absent)}."
            )
        drawn = store.add("tickets", 0)
        for ticket in range(answered + 1, drawn + 1):
            store.set(f"answer/{ticket}", name)
        answered = drawn
        time.sleep(_POLL_SECONDS)
    return part


def choose_interface(store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
    """Have gloo use the interface that reaches the rendezvous address, unless the user has chosen one, and try it.

    All ranks call this, with a part of the store that is theirs. If any cannot reach another, all raise.
    """
    if (rendezvous := store_host(store)) is None:
        return
    source = _source_towards(rendezvous)
    if not ip_address(source).is_loopback:
        store.set("outside", source)
    _barrier(store, "routes", size, timeout)
    if not store.check(["outside"]):  # one machine
        return
    if ip_address(source).is_loopback:  # the rendezvous is on this host, whose own name leads nowhere
        source = _source_towards(store.get("outside").decode())
    interfaces = _interfaces()
    interface = os.environ.get(INTERFACE, "").split(",")[0]
    if interface:
        source = next(iter(interfaces.get(interface, [])), "")
    else:
        interface = next((name for name, addresses in interfaces.items() if source in addresses), "")
        # A host whose address is routed may keep it on loopback, where gloo would take 127.0.0.1.
        if interface and not ip_address(interfaces[interface][0]).is_loopback:
            os.environ[INTERFACE], source = interface, interfaces[interface][0]
    _try_links(store, rank, size, timeout, interface, source)


def _try_links(store: dist.Store, rank: int, size: int, timeout: timedelta, interface: str, address: str) -> None:
    """Each rank listens where gloo will, and connects to the next rank and to others all around the job."""
    host = socket.gethostname()
    others = sorted({(rank + max(1, size * step // MOST_TRIED)) % size for step in range(MOST_TRIED)})
    with closing(socket.socket(_family(address))) as server:
        if address:
            server.bind(socket.getaddrinfo(address, 0)[0][4])
            server.listen()
        else:
            having = ", ".join(name for name, addresses in _interfaces().items() if addresses)
            store.set("failure", f"{host} (rank {rank}) has no interface {interface!r} with an address, only {having}")
        store.set(f"listener/{rank}", json.dumps(_Listener(host, rank, interface, address, server.getsockname()[1])))
        listeners = [_Listener(*json.loads(text)) for text in store.multi_get([f"listener/{n}" for n in others])]
        for other in filter(lambda other: other.address, listeners):
            try:
                socket.create_connection((other.address, other.port), CONNECT_SECONDS).close()
            except OSError as error:
                store.compare_set(
                    "failure",
                    "",
                    f"{host} (rank {rank}) cannot reach {other.host} (rank {other.rank}) at {other.address}, the "
                    f"address of its interface {other.interface} ({error})",
                )
                break
        _barrier(store, "connections", size, timeout)
    if store.check(["failure"]):
        failure = store.get("failure").decode()
        with suppress(dist.DistError):
            _barrier(store, "failure", size, timeout)  # the store may end with this rank
        raise ConnectionError(
            f"The hosts cannot connect to each other: {failure}. They exchange small messages over gloo, beside NCCL. "
            f"On each host, set {INTERFACE} to an interface that the others can reach, or unset it to get the one "
            "that reaches the rendezvous address. A firewall must let the hosts connect on any port."
        )


def _barrier(store: dist.Store, name: str, size: int, timeout: timedelta) -> None:
    if store.add(f"{name}/ranks", 1) == size:
        store.set(f"{name}/passed", "")
    store.wait([f"{name}/passed"], timeout)


def _source_towards(host: str) -> str:
    """This host's address on the route there. Connecting a datagram socket looks the route up, and sends nothing."""
    routes = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    for family, kind, _, _, target in sorted(routes, key=lambda route: route[0] != socket.AF_INET):
        with suppress(OSError), closing(socket.socket(family, kind)) as probe:
            probe.connect(target)
            return probe.getsockname()[0]
    raise ConnectionError(f"The hosts cannot connect to each other: {socket.gethostname()} has no route to {host}.")


def _interfaces() -> dict[str, list[str]]:
    """The addresses of each interface. gloo takes the first."""
    return {
        name: [entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]
        for name, entries in psutil.net_if_addrs().items()
    }


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
