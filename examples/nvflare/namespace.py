"""Run Python with the given arguments in a Linux network namespace that has only loopback.

When FLARE starts, it probes other addresses and briefly binds to all interfaces.
"""

import fcntl
import os
import socket
import struct
import sys

import psutil

# From <linux/sockios.h> and <net/if.h>.
SIOCSIFFLAGS, IFF_UP, IFREQ_FORMAT = 0x8914, 0x1, "16sH22x"


def list_active_interfaces():
    return [name for name, stats in psutil.net_if_stats().items() if "up" in stats.flags.split(",")]


def enter_network_namespace():
    """Restart this program in a new namespace, unless loopback is already the only interface."""
    interfaces = list_active_interfaces()
    if not interfaces:
        with socket.socket() as handle:
            fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack(IFREQ_FORMAT, b"lo", IFF_UP))
    elif interfaces != ["lo"]:
        if sys.platform != "linux":
            sys.exit(f"A network namespace needs Linux, but this is {sys.platform}.")
        command = ["unshare", "--map-root-user", "--net", sys.executable, *sys.orig_argv[1:]]
        os.execvp(command[0], command)


if __name__ == "__main__":
    enter_network_namespace()
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
