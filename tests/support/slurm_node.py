"""A real SLURM cluster of this one machine, in a temporary directory.

It needs root, and Debian's slurm-wlm. It touches none of the system's SLURM or MUNGE settings.
"""

import os
import secrets
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.processes import wait_until
from tests.support.s3_server import find_free_ports
from vidground.pipeline.process_lifetime import die_with_parent

CONFIG_TEMPLATE = """\
ClusterName=vidground
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={directory}/munge.socket,cred_expire=10
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=64000
PartitionName=main Nodes=ALL Default=YES State=UP
"""


@contextmanager
def start_slurm_node():
    """Yield the environment variables that SLURM's commands need to reach the cluster."""
    host = socket.gethostname().partition(".")[0]
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        raise RuntimeError(f"SLURM listens at the address of {host}, which is not loopback here.")
    with TemporaryDirectory(prefix="slurm-") as name, ExitStack() as stack:
        directory = Path(name)
        (directory / "key").touch(0o600)
        (directory / "key").write_bytes(secrets.token_bytes(128))
        config = CONFIG_TEMPLATE.format(host=host, ports=find_free_ports(2), directory=directory)
        (directory / "slurm.conf").write_text(config)
        environment = {"SLURM_CONF": str(directory / "slurm.conf")}
        run_client = partial(subprocess.run, env=os.environ | environment, capture_output=True)

        def start_daemon(*command):
            log = stack.enter_context((directory / f"{command[0]}.log").open("w"))
            process = subprocess.Popen(
                command,
                env=os.environ | environment,
                stdout=log,
                stderr=log,
                preexec_fn=partial(die_with_parent, os.getpid()),
            )
            stack.callback(process.wait)
            stack.callback(process.terminate)
            return process

        files = {
            "key-file": "key",
            "socket": "munge.socket",
            "pid-file": "pid",
            "seed-file": "seed",
        }
        options = [f"--{option}={directory / file}" for option, file in files.items()]
        daemons = [start_daemon("munged", "--foreground", "--force", *options)]
        wait_until((directory / "munge.socket").exists)
        daemons += [start_daemon("slurmctld", "-D"), start_daemon("slurmd", "-D")]

        def is_node_idle():
            if any(process.poll() is not None for process in daemons):
                raise RuntimeError("\n".join(log.read_text() for log in directory.glob("*.log")))
            return run_client(["sinfo", "--noheader", "--format=%t"]).stdout.strip() == b"idle"

        wait_until(is_node_idle)
        stack.callback(wait_until, lambda: not run_client(["squeue", "--noheader"]).stdout)
        stack.callback(run_client, ["scancel", "--partition=main"])
        yield environment
