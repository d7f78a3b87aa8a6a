"""Several hosts on one machine, each with its own address, host name, processes and scratch folder.

A host is a set of Linux namespaces, and so is the switch between them. Nothing is added to the machine's own network or
files, and the kernel removes each namespace with its last process, even if the tests are killed.
"""

import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
PORT = 29500
_SET_BY_HAND = ("GLOO_", "NCCL_", "TORCH_NCCL_", "TP_SOCKET", "MASTER_", "SLURM_")


class Namespaces:
    """They last as long as their first process, which waits for the end of its input."""

    def __init__(self):
        unshare = ["unshare", "--net", "--uts", "--mount", "--propagation=private", "--pid", "--fork", "--mount-proc"]
        self._keeper = subprocess.Popen(
            [*unshare, "sh", "-c", "echo ready; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._keeper.stdout.readline(), "These tests need root, with the right to make namespaces."
        self.pid = psutil.Process(self._keeper.pid).children()[0].pid
        self.enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", "--pid"]

    def shell(self, script, *arguments):
        subprocess.run([*self.enter, "sh", "-ec", script, "sh", *map(str, arguments)], check=True)

    def remove(self):
        """Every process inside gets a SIGKILL."""
        self._keeper.stdin.close()
        self._keeper.stdout.close()
        self._keeper.wait()


class Host(Namespaces):
    """Its name resolves to loopback, as on a fresh Debian or Ubuntu. It sees its ``folder`` at the path ``scratch``."""

    def __init__(self, name, index, switch, folder, scratch):
        super().__init__()
        self.name, self.index, self.address = name, index, f"10.213.0.{index + 1}"
        self.folder, self._switch, self._port = folder, switch, f"port{index}"
        self.launcher = None
        folder.mkdir()
        (names := folder.with_suffix(".hosts")).write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
        self.shell('hostname "$1"; mount --bind "$2" /etc/hosts; mount --bind "$3" "$4"', name, names, folder, scratch)
        cable = ["ip", "link", "add", self._port, "type", "veth", "peer", "name", "eth0", "netns", str(self.pid)]
        subprocess.run(["nsenter", f"--target={switch.pid}", "--net", *cable], check=True)
        switch.shell('ip link set "$1" master switch up', self._port)
        self.shell('ip link set lo up; ip address add "$1/24" dev eth0; ip link set eth0 up', self.address)

    def start(self, *arguments):
        variables = {name: value for name, value in os.environ.items() if not name.startswith(_SET_BY_HAND)}
        variables |= {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
        with (self.folder / "job.log").open("w") as log:
            command = [*self.enter, sys.executable, *map(str, arguments)]
            self.launcher = subprocess.Popen(command, env=variables, stdout=log, stderr=log)

    def learn_name(self, other):
        with self.folder.with_suffix(".hosts").open("a") as names:
            names.write(f"{other.address} {other.name}\n")

    def unplug(self):
        """Its packets vanish, and nobody is told."""
        self._switch.shell('ip link set "$1" down', self._port)

    @property
    def log(self):
        return (self.folder / "job.log").read_text(errors="replace")


class Cluster:
    def __init__(self, folder):
        self.scratch, self.shared = folder / "scratch", folder / "shared"
        self.scratch.mkdir()
        self.shared.mkdir()
        self._folder, self._switch, self.hosts = folder, Namespaces(), []
        self._switch.shell("ip link add switch type bridge; ip link set switch up")

    def add_host(self):
        index = len(self.hosts)
        name = f"host{index}-{secrets.token_hex(3)}"
        self.hosts.append(Host(name, index, self._switch, self._folder / f"disk{index}", self.scratch))

    def torchrun(self, hosts, *script, nodes=None, address=None, options=()):
        """Start one rank on each of the hosts, in a job of so many nodes."""
        job = [
            f"--nnodes={nodes or len(hosts)}",
            f"--master-addr={address or self.hosts[0].address}",
            f"--master-port={PORT}",
            *options,
        ]
        for host in hosts:
            host.start("-m", "torch.distributed.run", *job, f"--node-rank={host.index}", *script)

    def statuses(self, hosts, seconds):
        """The exit status of each host's torchrun. Fails unless all end in time."""
        self.wait_until(lambda: all(host.launcher.poll() is not None for host in hosts), seconds)
        return [host.launcher.returncode for host in hosts]

    def wait_until(self, condition, seconds):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"still waiting after {seconds:.0f} s\n{self.logs}"
            time.sleep(0.1)

    @property
    def logs(self):
        return "\n".join(f"--- {host.name}\n{host.log}" for host in self.hosts if host.launcher)

    def remove(self):
        for namespaces in (*self.hosts, self._switch):
            namespaces.remove()
