"""The real fork server, whose supervisors have the fake driver."""

import os

import keelvm.supervisor.process.egress  # noqa: F401  A supervisor would import it on demand.
from keelvm.supervisor.process import forking, saving
from keelvm.vmm import choice
from tests.fakes import steps
from tests.fakes.vmm import FakeVmm


def become(*arguments, real=forking._become):
    real(*arguments)
    if os.environ.get(steps.ALL):
        steps.Audit.listener = steps.report_changes


forking._become = become
saving._RETRY_DELAYS = (0.01, 0.01)
choice.DRIVERS["qemu"] = FakeVmm
forking.serve()
