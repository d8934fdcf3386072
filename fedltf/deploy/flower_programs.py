"""Run Flower's SuperLink or SuperNode as a deployment needs it. The last arguments are Flower's."""

import os
import socket
import sys
from pathlib import Path

from fedltf_core.wire.flower_internals import run_superlink, run_supernode

RUN_ID_BYTES = 8
_ESTABLISHED = "01"  # A socket that has been closed belongs to no account.


def is_own_connection(client: tuple[str, int], server: tuple[str, int]) -> bool:
    """Say whether this account has opened a connection on loopback. Only Linux can tell."""
    ends = [
        f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}"
        for host, port in (client, server)
    ]
    rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
    return any(row[1:4] == [*ends, _ESTABLISHED] and int(row[7]) == os.geteuid() for row in rows)


if __name__ == "__main__":
    if sys.argv.pop(1) == "superlink":
        run_superlink(is_own_connection)
    else:
        with open(int(sys.argv.pop(1)), "wb", buffering=0) as pipe:
            run_supernode(lambda run: pipe.write(run.to_bytes(RUN_ID_BYTES)))
