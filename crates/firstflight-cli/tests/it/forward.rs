//! `forward` and `serve --to`, between real TCP programs.

use std::{
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    net::{Shutdown, TcpStream},
    sync::mpsc::channel,
    thread,
    time::Duration,
};

use crate::support::*;

fn pair(home: &Home, serve: impl Fn(TcpStream) + Clone + Send + 'static) -> (Daemon, Daemon) {
    let server = home.serve(&format!("--to {}", backend(serve)));
    let forward = home.forward(&server.target, "--record record");
    (server, forward)
}

fn echo(tcp: TcpStream) {
    drop(io::copy(&mut &tcp, &mut &tcp));
}

/// Writes, half-closes, and reads to the end.
fn exchange(mut tcp: &TcpStream, bytes: &[u8]) -> Vec<u8> {
    thread::scope(|scope| {
        let reader = scope.spawn(move || read_all(tcp));
        tcp.write_all(bytes).unwrap();
        tcp.shutdown(Shutdown::Write).unwrap();
        reader.join().unwrap()
    })
}

/// What arrives before the reset.
#[track_caller]
fn until_reset(mut tcp: &TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    assert_eq!(
        tcp.read_to_end(&mut bytes).unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
    bytes
}

#[test]
fn the_server_may_speak_first_with_every_handshake() {
    let home = Home::new();
    let (server, _) = pair(&home, |mut tcp| {
        tcp.write_all(b"220 ready\r\n").unwrap();
        let line = BufReader::new(&tcp).lines().next().unwrap().unwrap();
        write!(tcp, "221 bye, {line}\r\n").unwrap();
    });
    for handshake in HANDSHAKES {
        let forward = home.forward(
            &server.target,
            &format!("--record record --handshake {handshake}"),
        );
        let mut tcp = BufReader::new(forward.connect());
        assert_eq!((&mut tcp).lines().next().unwrap().unwrap(), "220 ready");
        tcp.get_mut().write_all(b"QUIT\r\n").unwrap();
        assert_eq!(io::read_to_string(tcp).unwrap(), "221 bye, QUIT\r\n");
        assert_eq!(forward.event("connection")["handshake"], handshake);
        assert_eq!(server.event("request")["bytes"], 0);
    }
}

#[test]
fn the_first_bytes_are_early_data_and_connections_wait_at_the_limit() {
    let home = Home::new();
    let server = home.serve("--echo");
    let forward = home.forward(
        &server.target,
        "--record record --max-connections 1 --early always",
    );
    let first = forward.connect();
    assert_eq!(forward.event("connection")["early"], "accepted");
    server.event("request");

    // While it waits its turn, its bytes are sure to arrive before its tunnel opens.
    let mut second = forward.connect();
    second.write_all(b"hello").unwrap();
    second
        .set_read_timeout(Some(Duration::from_millis(500)))
        .unwrap();
    assert_eq!(
        second.read(&mut [0]).unwrap_err().kind(),
        ErrorKind::WouldBlock
    );
    second.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(exchange(&first, b"one"), b"one");
    assert_eq!(exchange(&second, b""), b"hello");
    let request = server.event("request");
    assert_eq!(
        (&request["bytes"], &request["early"]),
        (&5.into(), &true.into())
    );
}

#[test]
fn half_close_crosses_in_both_directions() {
    let home = Home::new();
    let (_server, forward) = pair(&home, |tcp| {
        write!(&tcp, "{}", read_all(&tcp).len()).unwrap()
    });
    assert_eq!(exchange(&forward.connect(), &pattern(100_000)), b"100000");

    let (heard, hearing) = channel();
    let (_server, forward) = pair(&home, move |tcp| {
        heard.send(exchange(&tcp, b"done")).unwrap()
    });
    let tcp = forward.connect();
    assert_eq!(read_all(&tcp), b"done");
    exchange(&tcp, b"still here");
    assert_eq!(hearing.recv_timeout(PATIENCE).unwrap(), b"still here");
}

#[test]
fn many_connections_at_once_stay_whole() {
    let home = Home::new();
    let (server, forward) = pair(&home, echo);
    thread::scope(|scope| {
        for len in (0..24).map(|n| n * n * 1001) {
            let tcp = forward.connect();
            scope.spawn(move || assert!(exchange(&tcp, &pattern(len)) == pattern(len), "{len}"));
        }
    });
    assert!(!forward.log().contains("WARN"), "{}", forward.log());
    forward.stop();
    assert_eq!(server.stop().len(), 24);
}

#[test]
fn a_stalled_reader_stalls_its_writer_and_nobody_else() {
    let home = Home::new();
    let (_server, forward) = pair(&home, echo);
    let mut stalled = forward.connect();
    stalled
        .set_write_timeout(Some(Duration::from_secs(1)))
        .unwrap();
    let mut sent = 0;
    while let Ok(len) = stalled.write(&[7; 1 << 16]) {
        sent += len;
        assert!(sent < 96 << 20, "no buffer on the way is this large");
    }
    assert_eq!(exchange(&forward.connect(), b"other"), b"other");
    assert_eq!(exchange(&stalled, b"").len(), sent);
}

#[test]
fn a_reset_arrives_as_a_reset_after_the_bytes_before_it() {
    let home = Home::new();
    let (_server, forward) = pair(&home, |mut tcp| {
        tcp.read_exact(&mut [0]).unwrap();
        tcp.write_all(b"half a reply").unwrap();
        socket2::SockRef::from(&tcp)
            .set_linger(Some(Duration::ZERO))
            .unwrap();
    });
    let mut tcp = forward.connect();
    tcp.write_all(b"?").unwrap();
    assert_eq!(until_reset(&tcp), b"half a reply");
}

#[test]
fn it_outlives_its_server_and_delivers_once_after_a_restart() {
    let home = Home::new();
    let service = format!("--to {}", backend(echo));
    let server = home.serve(&service);
    let (forward, address) = (
        home.forward(&server.target, ""),
        server.address().to_owned(),
    );
    let mut open = forward.connect();
    open.write_all(b"a").unwrap();
    open.read_exact(&mut [0]).unwrap();

    drop(server);
    let server = home.serve_on(&address, &service);
    // A late acknowledgment may already have drawn the stateless reset, and then the write fails.
    let written = open.write_all(b"enough bytes for a stateless reset to answer");
    let error = written.and_then(|()| open.read(&mut [0])).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    // A node vouches only for the time since it started, which must cover the handshake.
    thread::sleep(Duration::from_secs(1));
    assert_eq!(exchange(&forward.connect(), b"again"), b"again");
    assert_eq!(server.stop().len(), 1);
}

#[test]
fn a_tunnel_that_cannot_be_made_is_reset_and_explained() {
    let home = Home::new();
    let (_held, address) = dead_backend();
    let server = home.serve(&format!("--to {address}"));
    let forward = home.forward(&server.target, "--record record");
    until_reset(&forward.connect());
    forward.logs("cannot reach its backend");

    let server = home.serve("--echo --max-connections 1");
    let forward = home.forward(&server.target, "");
    let _held = forward.connect();
    server.event("request");
    until_reset(&forward.connect());
    forward.logs("limit of connections");

    let runtime = tokio::runtime::Runtime::new().unwrap();
    let calls_only =
        firstflight::Server::builder(firstflight::Identity::generate()).bind("127.0.0.1:0");
    let calls_only = runtime.block_on(calls_only).unwrap();
    let forward = home.forward(&calls_only.target().to_string(), "");
    until_reset(&forward.connect());
    forward.logs("does not carry TCP");
}

#[test]
fn stopping_either_end_resets_an_idle_tunnel_at_both() {
    for stops_server in [true, false] {
        let home = Home::new();
        let (arrived, arrivals) = channel();
        let (server, forward) = pair(&home, move |tcp| arrived.send(tcp).unwrap());
        let (near, far) = (forward.connect(), arrivals.recv_timeout(PATIENCE).unwrap());
        // Well under the idle timeout, so the other end must have been told.
        for tcp in [&near, &far] {
            tcp.set_read_timeout(Some(PATIENCE / 3)).unwrap();
        }
        let (stopped, _other) = if stops_server {
            (server, forward)
        } else {
            (forward, server)
        };
        stopped.stop();
        until_reset(&near);
        until_reset(&far);
    }
}
