"""A stock HTTP/3 client on aioquic: aioquic_client.py PORT TRUSTED.pem UNTRUSTED.pem"""

import asyncio
import sys
from dataclasses import dataclass, field

from aioquic.asyncio.client import connect
from aioquic.asyncio.protocol import QuicConnectionProtocol
from aioquic.h3.connection import H3_ALPN, H3Connection
from aioquic.h3.events import DataReceived, HeadersReceived
from aioquic.quic.configuration import QuicConfiguration
from aioquic.quic.events import QuicEvent


@dataclass
class Response:
    """Headers and trailers together, and the body."""

    fields: dict[bytes, bytes] = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Client(QuicConnectionProtocol):
    """Sends requests, and gathers their responses."""

    http: H3Connection | None = None
    responses: dict[int, Response]

    def layer(self) -> H3Connection:
        if self.http is None:
            self.http, self.responses = H3Connection(self._quic), {}
        return self.http

    def quic_event_received(self, event: QuicEvent) -> None:
        for part in self.layer().handle_event(event):
            if not isinstance(part, HeadersReceived | DataReceived):
                continue
            response = self.responses[part.stream_id]
            if isinstance(part, HeadersReceived):
                response.fields.update(part.headers)
            else:
                response.body += part.data
            if part.stream_ended:
                response.ended.set()

    async def post(self, path: bytes, body: bytes, trailer: bytes | None = None) -> Response:
        http, stream = self.layer(), self._quic.get_next_available_stream_id()
        response = self.responses[stream] = Response()
        head = [
            (b":method", b"POST"),
            (b":scheme", b"https"),
            (b":authority", b"localhost"),
            (b":path", path),
        ]
        http.send_headers(stream, head)
        http.send_data(stream, body, end_stream=trailer is None)
        if trailer is not None:
            http.send_headers(stream, [(b"x-trailer", trailer)], end_stream=True)
        self.transmit()
        await response.ended.wait()
        return response


def require(holds: bool, claim: str) -> None:
    if not holds:
        sys.exit(f"aioquic: not true that {claim}")
    print(f"aioquic: {claim}")


async def exercise(port: int, root: str) -> None:
    configuration = QuicConfiguration(alpn_protocols=H3_ALPN, server_name="localhost")
    configuration.load_verify_locations(root)
    async with connect(
        "127.0.0.1", port, configuration=configuration, create_protocol=Client
    ) as client:
        assert isinstance(client, Client)
        require(client._quic.tls._certificate_request is None, "no client certificate is asked for")

        response = await client.post(b"/a?b", b"")
        require(response.fields[b":status"] == b"200", "the status is 200")
        require(
            response.fields[b"x-seen"] == b"https://localhost/a?b tls anonymous",
            "the handler sees the request",
        )

        body = bytes(range(251)) * 1000
        response = await client.post(b"/", body, b"end")
        require(response.body == body, f"a body of {len(body)} bytes comes back")
        require(response.fields[b"x-trailer"] == b"end", "trailers come back")

        bodies = [str(number).encode() for number in range(20)]
        responses = await asyncio.gather(*(client.post(b"/", body) for body in bodies))
        require(
            [bytes(response.body) for response in responses] == bodies, "20 requests run at once"
        )


async def main(port: int, trusted: str, untrusted: str) -> None:
    await exercise(port, trusted)
    try:
        await exercise(port, untrusted)
    except ConnectionError:
        print("aioquic: the handshake fails under another root")
    else:
        sys.exit("aioquic: the certificate was not checked")


if __name__ == "__main__":
    asyncio.run(asyncio.wait_for(main(int(sys.argv[1]), sys.argv[2], sys.argv[3]), 60))
