"""One end of a stream in Python, through rds or pyzmq. It speaks as protocol.rs says."""

import json
import os
import sys
import threading
import time

done = 0
stopped = False


def emit(event: object) -> None:
    os.write(1, json.dumps(event).encode() + b"\n")


def answer_requests() -> None:
    global stopped
    for line in sys.stdin:
        if json.loads(line) == "Progress":
            emit({"Progress": {"datagrams": done, "at_ns": time.monotonic_ns()}})
        stopped |= json.loads(line) == "Stop"
    os._exit(0)


def open_socket(contender: str, server: str, sends: bool):
    if contender == "Pyzmq":
        import zmq

        sock = zmq.Context.instance().socket(zmq.PUSH if sends else zmq.PULL)
        (sock.connect if sends else sock.bind)(f"tcp://{server}")
        return sock, f"pyzmq is {zmq.__version__}, with its own libzmq {zmq.zmq_version()}."
    import rds

    sock = rds.Socket(0 if sends else int(server.rpartition(":")[2]))
    if sends:
        sock.connect(server)
    return sock, None


def main() -> None:
    global done
    job = json.loads(sys.argv[1])
    sends = "Sender" in job["role"]
    sock, note = open_socket(job["contender"], job["setup"]["server"], sends)
    filler = bytes(index % 251 for index in range(job["setup"]["size"] - 8))
    emit({"Ready": {"note": note}})
    threading.Thread(target=answer_requests, daemon=True).start()
    while not stopped:
        due = done.to_bytes(8, "little") + filler
        if sends:
            sock.send(due)
        elif sock.recv() != due:
            sys.exit(f"datagram {done} is missing or corrupted")
        done += 1
    emit({"Finished": {"datagrams": done, "times": None}})
    # The socket stays open while its last datagrams arrive.
    threading.Event().wait()


main()
