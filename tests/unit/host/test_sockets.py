import socket
import time

from probed.host import sockets


def test_a_request_on_a_used_connection_shows_as_unanswered_until_its_reply():
    def unanswered_ms():
        time.sleep(0.05)  # several ticks of the kernel's clock
        [served] = sockets.tcp_sockets(sockets.ESTABLISHED, port=address[1])
        return served.unanswered_ms

    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        with socket.create_connection(address) as client, listener.accept()[0] as server:
            assert unanswered_ms() == 0
            for _ in range(2):
                client.sendall(b"request")
                assert unanswered_ms() > 0
                server.sendall(b"reply")
                assert unanswered_ms() == 0
