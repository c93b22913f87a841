"""Runs commands inside a kernel-lab guest, one per TCP connection.

The client sends one line of JSON: {"argv": [...], "cwd": ..., "timeout": ...}.
The answer is a series of frames, each a kind byte, a 32-bit big-endian length
and that many bytes:

    o  standard output     x  the exit status in decimal (last frame)
    e  standard error      t  the time limit was reached (last frame)

If the client goes away, or time runs out, the command's process group is
killed. Processes that a command leaves behind when it ends by itself live on.
"""

import json
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import time

PORT = 7000
ENVIRONMENT = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/var/tmp",
    "TMPDIR": "/var/tmp",
    "LANG": "C.UTF-8",
    "LAB_SHARE": "/run/share",
    "MODPROBE_OPTIONS": "-d /run/lab",  # where the guest kernel's modules are
    "PYTHONUNBUFFERED": "1",
}


def serve(link: socket.socket) -> None:
    def send(kind: bytes, body: bytes = b"") -> None:
        link.sendall(struct.pack("!cI", kind, len(body)) + body)

    request = json.loads(link.makefile("rb").readline())
    deadline = time.monotonic() + request["timeout"] if request["timeout"] else None
    try:
        child = subprocess.Popen(
            request["argv"],
            cwd=request["cwd"] if os.path.isdir(request["cwd"]) else "/",
            env=ENVIRONMENT,
            process_group=0,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
    except OSError as error:
        send(b"e", f"{error}\n".encode())
        send(b"x", b"127" if isinstance(error, FileNotFoundError) else b"126")
        return

    assert child.stdout and child.stderr
    pipes = {child.stdout.fileno(): b"o", child.stderr.fileno(): b"e"}
    ended = os.pidfd_open(child.pid)
    try:
        while True:
            left = deadline - time.monotonic() if deadline else None
            if left is not None and left <= 0:
                send(b"t")
                return
            ready = select.select([link.fileno(), ended, *pipes], [], [], left)[0]
            if link.fileno() in ready:
                return
            readable = [pipe for pipe in pipes if pipe in ready]
            for pipe in readable:
                if data := os.read(pipe, 65536):
                    send(pipes[pipe], data)
                else:
                    del pipes[pipe]
            if ended in ready and not readable:
                status = child.wait()
                send(b"x", b"%d" % (status if status >= 0 else 128 - status))
                return
    finally:
        if child.returncode is None:
            os.killpg(child.pid, signal.SIGKILL)


def main() -> None:
    listener = socket.create_server((sys.argv[1], PORT))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # no zombies
    print("kernel-lab: ready", flush=True)
    while True:
        link = listener.accept()[0]
        if os.fork() == 0:
            try:
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                serve(link)
            finally:
                os._exit(0)
        link.close()


main()
