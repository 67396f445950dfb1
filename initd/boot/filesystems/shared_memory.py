"""Limits on what stays in memory after its job has ended: tmpfs files and System V IPC.

It counts against the jobs' memory, and no kill frees it. By the kernel's defaults it could take
all of that, and no job could start to delete it. So these limits add up to less.
"""

from contextlib import suppress

from ...linux.fds import write_setting

_FOR_PROCESSES = 32 << 20  # At least.
_PERCENT = {"/dev/shm": 60, "/run": 12, "/run/lock": 1, "/dev": 1}
_SYSV_PERCENT = 12
_BYTES_PER_FILE = 16 << 10  # A file costs about 1 KiB, which a tmpfs's size does not count.
_FEWEST_FILES = 512
_SYSTEMD_RUN = 24 << 20  # It refuses to reload with less than 16 MiB free there.


def tmpfs_options(path: str, jobs_memory: int, *, systemd: bool) -> str:
    size = _budget(jobs_memory) * _PERCENT[path] // 100
    if systemd and path == "/run":
        size = max(size, _SYSTEMD_RUN)
    return f"size={size},nr_inodes={max(size // _BYTES_PER_FILE, _FEWEST_FILES)}"


def limit_sysv_ipc(jobs_memory: int) -> None:
    budget = _budget(jobs_memory)
    sets = min(budget >> 18, 4096)
    for name, value in {
        "shmall": budget * _SYSV_PERCENT // 100 >> 12,  # Pages.
        "shmmni": sets,
        "msgmni": min(max(budget >> 22, 16), 4096),
        "sem": f"32000 {min(budget >> 13, 1 << 30)} 500 {sets}",  # The second is their total.
    }.items():
        with suppress(FileNotFoundError):  # The kernel has none.
            write_setting(f"/proc/sys/kernel/{name}", value)


def _budget(jobs_memory: int) -> int:
    return max(jobs_memory - max(jobs_memory // 8, _FOR_PROCESSES), jobs_memory // 4)
