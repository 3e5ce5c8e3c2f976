"""A real Slurm cluster of one node, on loopback."""

import getpass
import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from projects import wait_until

SLURM_CONF_TEMPLATE = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
Prolog={directory}/prolog
{topology}
"""
CPU_TOPOLOGY = """\
NodeName={host} NodeAddr=127.0.0.1 CPUs=1 RealMemory=1000
PartitionName=main Nodes=ALL Default=YES MaxTime=2:00:00 State=UP
"""
# The controller accepts this hardware without checking it against the machine's.
GPU_TOPOLOGY = """\
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
GresTypes=gpu
MaxMemPerCPU=200
NodeName=DEFAULT Sockets=1 CoresPerSocket=8 CoreSpecCount=2 RealMemory=1000 MemSpecLimit=200
NodeName={host} NodeAddr=127.0.0.1 Gres=gpu:h100:2
PartitionName=main Nodes=ALL Default=YES MaxTime=1-00:00:00
PartitionName=node-limit Nodes=ALL MaxMemPerNode=300 Hidden=YES
PartitionName=cpu-limit Nodes=ALL MaxMemPerCPU=50
PartitionName=two-cpus Nodes=ALL MaxCPUsPerNode=2
"""


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def run_slurm_cluster(find_program, topology=CPU_TOPOLOGY):
    """Yield the path for SLURM_CONF. The prolog fails while `fail-prolog` exists beside it."""
    with tempfile.TemporaryDirectory() as directory_name, ExitStack() as stack:
        directory = Path(directory_name)
        (directory / "munge.key").write_bytes(os.urandom(64))
        (directory / "munge.key").chmod(0o600)
        (directory / "prolog").write_text(f"#!/bin/sh\ntest ! -e {directory}/fail-prolog\n")
        (directory / "prolog").chmod(0o700)
        if "Gres=" in topology:
            (directory / "gres.conf").write_text("Name=gpu Type=h100 File=/dev/null,/dev/zero\n")
        host = socket.gethostname().partition(".")[0]
        (directory / "slurm.conf").write_text(
            SLURM_CONF_TEMPLATE.format(
                directory=directory,
                host=host,
                topology=topology.format(host=host),
                user=getpass.getuser(),
                controller_port=find_free_port(),
                node_port=find_free_port(),
            )
        )
        env = os.environ | {"SLURM_CONF": str(directory / "slurm.conf")}

        def start_daemon(name, *arguments):
            streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = subprocess.Popen([find_program(name), *arguments], env=env, **streams)
            stack.callback(process.wait)
            stack.callback(process.terminate)

        def read_output(*command):
            return subprocess.run(command, env=env, capture_output=True, text=True).stdout

        file_options = [
            f"--{kind}-file={directory}/munge.{kind}" for kind in ("key", "pid", "seed")
        ]
        start_daemon(
            "munged", "--foreground", "--force", f"--socket={directory}/munge.socket", *file_options
        )
        wait_until((directory / "munge.socket").exists)
        start_daemon("slurmctld", "-D")
        start_daemon("slurmd", "-D")
        wait_until(lambda: read_output("sinfo", "-h", "-o", "%t").strip() == "idle")
        yield env["SLURM_CONF"]
