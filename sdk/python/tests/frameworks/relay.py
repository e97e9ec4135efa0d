"""A worker that passes its lines to and from a socket, so that a test's own process can be the agent."""

import os
import socket
import sys
import threading


def send() -> None:
    while data := os.read(0, 65536):
        connection.sendall(data)
    connection.shutdown(socket.SHUT_WR)


connection = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
threading.Thread(target=send, daemon=True).start()
while data := connection.recv(65536):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
