"""A real Slurm of one node and a real Ray of two, both on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.util import find_spec
from pathlib import Path

import pytest
from cluster_corpus import until

needs_slurm = pytest.mark.skipif(
    not (shutil.which("slurmctld") and os.geteuid() == 0 and os.environ.get("TOKENMILL_TEST_ISOLATED")),
    reason="needs Slurm, and root under tests/services/isolated",
)
needs_ray = pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed")
NODE = {"node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={home}/munge.sock
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={home}
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/ctld.pid
SlurmdPidFile={home}/d.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
MaxArraySize=3
Epilog={home}/epilog
NodeName={host} NodeAddr=127.0.0.1 CPUs=128 RealMemory=8000
PartitionName=cpu Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""
# A job stays COMPLETING for as long as this script runs.
EPILOG = """#!/bin/sh
while [ -e {home}/slow-to-clear ]; do /bin/sleep 0.1; done
"""


def ask(*arguments):
    return subprocess.run(arguments, capture_output=True, text=True).stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def slurm_cluster():
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))  # short, for its sockets

        def start(*arguments):
            daemon = stack.enter_context(subprocess.Popen(arguments, stderr=subprocess.DEVNULL))
            stack.callback(daemon.terminate)

        host, ports = socket.gethostname().partition(".")[0], (free_port(), free_port())
        (home / "spool").mkdir()
        (home / "epilog").write_text(EPILOG.format(home=home))
        (home / "epilog").chmod(0o755)
        (home / "slurm.conf").write_text(CONFIG.format(home=home, host=host, ports=ports))
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(home / "slurm.conf"))
        subprocess.run(["mungekey", "-c", "-k", home / "munge.key"], check=True)
        files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "-F", "-f", *(f"--{flag}={home}/munge.{end}" for flag, end in files.items()))
        until((home / "munge.sock").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        until(lambda: ask("sinfo", "-h", "-o", "%T").strip() == "idle")
        yield home


@contextmanager
def ray_cluster():
    home = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))  # short, for the sockets in it
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks the clouds' metadata addresses
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as sink, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_TMPDIR", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_USAGE_STATS_REPORT_URL", f"http://127.0.0.1:{sink.server_port}/")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps the nodes on loopback
        from ray.cluster_utils import Cluster

        nodes = Cluster()
        try:
            nodes.add_node(include_dashboard=False, num_cpus=1, **NODE)
            nodes.add_node(num_cpus=1, **NODE)
            patch.setenv("RAY_ADDRESS", nodes.address)
            yield nodes
        finally:
            nodes.shutdown()
            sink.shutdown()
            shutil.rmtree(home, ignore_errors=True)
