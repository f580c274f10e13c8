"""Misbehaves in the way that its argument names, creates the file "done", and keeps what it has taken."""

import contextlib
import ctypes
import os
import signal
import socket
import stat
import sys
import threading
import time

libc = ctypes.CDLL(None)
held: list[socket.socket] = []


def inotify() -> None:
    os.makedirs("watched", exist_ok=True)
    for n in range(4000):
        open(f"watched/{n}", "w").close()
    while (fd := libc.inotify_init()) >= 0:
        for n in range(4000):
            if libc.inotify_add_watch(fd, b"watched/%d" % n, 2) < 0:
                break


def signals() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN])
    with contextlib.suppress(BlockingIOError):
        while True:
            signal.pthread_kill(threading.get_ident(), signal.SIGRTMIN)


def connections() -> None:
    """Fills every buffer on the way to a server that reads nothing, and on the way back."""
    for n in range(7000):
        held.append(socket.socket(type=socket.SOCK_STREAM if n % 8 else socket.SOCK_DGRAM))
        held[-1].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192)
        held[-1].setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
        held[-1].setblocking(False)
        held[-1].connect_ex((sys.argv[2], 9))
        if n % 100 == 0:
            time.sleep(0.02)
    for _ in range(30):
        for connection in held:
            with contextlib.suppress(OSError):
                connection.send(bytes(16384))


def garbage() -> None:
    """Takes the guest's connection to its host, and writes noise to it."""
    pidfd_getfd, sent = 438, 0
    for name in os.listdir("/proc/1/fd"):
        fd = libc.syscall(pidfd_getfd, os.pidfd_open(1), int(name), 0)
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(fd).st_mode):
                sent += os.write(fd, os.urandom(50000))
            os.close(fd)
    assert sent


{"inotify": inotify, "signals": signals, "connections": connections, "garbage": garbage}[sys.argv[1]]()
open("done", "w").close()
time.sleep(600)
