//! Keys, usage errors, help, and options from the environment.

use std::os::unix::fs::PermissionsExt;

use crate::support::*;

#[test]
fn a_key_is_private_and_never_overwritten() {
    let home = Home::new();
    let key = home.read("server.key");
    assert_eq!(
        home.path("server.key")
            .metadata()
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );
    home.run("keygen server.key")
        .exits(2)
        .says("never overwritten");
    for flag in ["--record-out", "--qlog"] {
        let args = format!("serve --key server.key --listen 127.0.0.1:0 --echo {flag} server.key");
        home.run(&args).exits(2).says("holds a private key");
    }
    assert_eq!(home.read("server.key"), key);
    assert_eq!(
        home.run("id server.key").exits(0).text(),
        format!("{}\n", home.id)
    );
}

#[test]
fn files_load_as_windows_saves_them() {
    let home = Home::new();
    let windows = |text: &str| -> Vec<u8> {
        let text = format!("\u{feff}# a note\n{text}\n").replace('\n', " \r\n");
        text.encode_utf16().flat_map(u16::to_le_bytes).collect()
    };
    home.write("server.key", windows(&home.read("server.key")));
    home.write("allow", windows(&home.id.to_uppercase()));
    let server = home.serve("--echo --allow allow");
    home.write("copy", windows(&home.read("record")));
    assert_eq!(
        home.call(&server.target, "--record copy --key server.key")
            .echoed(),
        "accepted"
    );
}

#[test]
fn bad_usage_is_exit_2_and_names_the_cause() {
    let home = Home::new();
    home.write("allow", format!("{}\nnonsense\n", home.id));
    let serve = "serve --key server.key --listen 127.0.0.1:0";
    let silent = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let call = format!("call {}@{}", home.id, silent.local_addr().unwrap());
    for (args, cause) in [
        (String::new(), "Usage"),
        (serve.into(), "--echo"),
        (
            format!("{serve} --echo --to localhost:1"),
            "cannot be used with",
        ),
        (format!("{serve} --to http://localhost:1"), "HOST:PORT"),
        (format!("{serve} --echo --capacity 0"), "--capacity 0"),
        (format!("{serve} --echo --allow allow"), "allow: line 2"),
        (
            format!("{serve} --echo --record-out no/such/folder"),
            "no/such/folder",
        ),
        (format!("{serve} --echo --key-log"), "SSLKEYLOGFILE"),
        (format!("{call} --timeout 0"), "above zero"),
        (format!("{call} --timeout inf"), "above zero"),
        (format!("{call} --handshake ssl"), "minimalt"),
        (format!("{call} --log loud"), "neither a level"),
        (format!("{call} --key allow"), "allow"),
        (
            format!("{call} --key server.key --handshake optls"),
            "client key",
        ),
        (call.replacen("ff1", "ff1q", 1), "id 1 of the target"),
    ] {
        assert!(
            home.run(&args).exits(2).says(cause).stdout.is_empty(),
            "{args}"
        );
    }
}

#[test]
fn the_environment_stands_in_for_options_and_loses_to_them() {
    let home = Home::new();
    let server = Daemon::start(home.command("serve").envs([
        ("FIRSTFLIGHT_KEY", "server.key"),
        ("FIRSTFLIGHT_LISTEN", "127.0.0.1:0"),
        ("FIRSTFLIGHT_ECHO", "yes"),
        ("FIRSTFLIGHT_JSON", "1"),
        ("FIRSTFLIGHT_TO", ""),
        ("FIRSTFLIGHT_KEY_LOG", "0"),
    ]));
    for (flag, handshake) in [("", "noise"), ("--handshake tls", "tls")] {
        let mut command = home.command(&format!("call {} --json {flag}", server.target));
        let call = Ended::of(command.env("FIRSTFLIGHT_HANDSHAKE", "noise"), b"").exits(0);
        assert_eq!(call.json()["handshake"], handshake);
    }
}

#[test]
fn completions_know_the_flags() {
    let home = Home::new();
    for shell in ["bash", "zsh", "fish", "powershell", "elvish"] {
        assert!(
            home.run(&format!("completions {shell}"))
                .exits(0)
                .text()
                .contains("record-out")
        );
    }
}
