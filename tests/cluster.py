"""Three hosts, each with its own network, host name and /run, joined by a bridge that only they can reach."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.jupyter import wait_until

ADDRESSES = {"head": "10.77.0.1", "node1": "10.77.0.11", "node2": "10.77.0.12"}
NODES = ("node1", "node2")

SSHD = """
HostKey {root}/host_key
AuthorizedKeysFile {root}/user_key.pub
PidFile none
StrictModes no
UsePAM no
PermitRootLogin prohibit-password
Banner {root}/banner
ForceCommand echo 'A chatty profile'; printf 'with no newline'; eval "$SSH_ORIGINAL_COMMAND"
"""
SSH = """
IdentityFile {root}/user_key
UserKnownHostsFile {root}/known_hosts
Host stranger
    HostName node1
    HostKeyAlias stranger
"""
SLURM = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
ReturnToService=2
SchedulerParameters=sched_interval=1
NodeName=node[1-2] CPUs=2 State=UNKNOWN
PartitionName=main Nodes=ALL Default=YES State=UP
"""


class Cluster:
    def __init__(self):
        self.root = Path(tempfile.mkdtemp(prefix="cluster-"))
        self.root.chmod(0o755)
        self.variables = {"SLURM_CONF": f"{self.root}/slurm.conf", "NBLAUNCH_LINK_TIMEOUT": "15"}
        self._holders, self._daemons = {}, []

    def start(self):
        self._write_files()
        for host in ADDRESSES:
            holder = self._holders[host] = subprocess.Popen(["unshare", "--net", "--uts", "--mount", "sleep", "3600"])
            wait_until(lambda holder=holder: psutil.Process(holder.pid).name() == "sleep")
            mounts = (
                f"mount --bind {self.root}/hosts /etc/hosts; mount --bind {self.root}/ssh_config /etc/ssh/ssh_config"
            )
            self.run(
                host,
                f"hostname {host}; ip link set lo up; mount -t tmpfs -o mode=755 run /run; mkdir /run/sshd /run/munge; {mounts}",
            )
        self.run("head", f"ip link add lan type bridge; ip addr add {ADDRESSES['head']}/24 dev lan; ip link set lan up")
        for node in NODES:
            self.run(
                "head",
                f"ip link add {node} type veth peer name eth0 netns {self._holders[node].pid}; ip link set {node} master lan up",
            )
            self.run(node, f"ip addr add {ADDRESSES[node]}/24 dev eth0; ip link set eth0 up")
            self._daemon(node, shutil.which("sshd"), "-D", "-e", "-f", f"{self.root}/sshd_config")
        for host in ADDRESSES:
            files = [
                f"--key-file={self.root}/munge.key",
                "--log-file=/run/munged.log",
                "--pid-file=/run/munged.pid",
                "--seed-file=/run/seed",
            ]
            self._daemon(host, "munged", "--foreground", "--force", *files)
            wait_until(lambda host=host: self.run(host, "munge -n", check=False))
        self._daemon("head", "slurmctld", "-D")
        for node in NODES:
            self._daemon(node, "slurmd", "-D", "-N", node)
        wait_until(lambda: self.run("head", "sinfo -h -t idle -o %D", check=False).strip() == "2", 60)

    def _write_files(self):
        for key in ("host_key", "user_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.root / key], check=True)
        (self.root / "munge.key").write_bytes(os.urandom(64))
        (self.root / "munge.key").chmod(0o600)
        texts = {
            "hosts": "127.0.0.1 localhost\n" + "".join(f"{address} {host}\n" for host, address in ADDRESSES.items()),
            "known_hosts": f"node1,node2 {(self.root / 'host_key.pub').read_text()}",
            "banner": "Authorized use only\n",
            **{
                name: text.format(root=self.root)
                for name, text in {"sshd_config": SSHD, "ssh_config": SSH, "slurm.conf": SLURM}.items()
            },
        }
        for name, text in texts.items():
            (self.root / name).write_text(text)

    def on(self, host, folder="/"):
        """The words that run a command on this host."""
        return ["nsenter", f"--target={self._holders[host].pid}", "--net", "--uts", "--mount", f"--wd={folder}"]

    def run(self, host, script, check=True):
        argv = [*self.on(host), "sh", "-ec", script]
        return subprocess.run(
            argv, check=check, capture_output=True, text=True, timeout=60, env=os.environ | self.variables
        ).stdout

    def _daemon(self, host, *argv):
        with open(self.root / f"{host}.log", "a") as log:
            self._daemons.append(
                subprocess.Popen([*self.on(host), *argv], stdout=log, stderr=log, env=os.environ | self.variables)
            )

    def processes(self, host, name=""):
        """Everything in the host's namespace was started by this cluster, or through it."""
        network, found = os.readlink(f"/proc/{self._holders[host].pid}/ns/net"), []
        assert network != os.readlink("/proc/self/ns/net")
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{process.pid}/ns/net") == network and process.name().startswith(name):
                    found.append(process)
        return found

    def kill(self, host, name=""):
        for process in self.processes(host, name):
            with contextlib.suppress(psutil.Error):
                process.kill()

    def stop(self):
        for host in self._holders:
            self.kill(host)
        for process in (*self._holders.values(), *self._daemons):
            process.wait()
        shutil.rmtree(self.root)
