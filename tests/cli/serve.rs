//! `volano serve` as a process. What it says over HTTP is tested in the server's crate.

use std::{
    io::{BufRead, BufReader, Read, Write, read_to_string},
    net::{TcpListener, TcpStream},
    process::{Child, Command, Stdio},
};

use crate::scratch::{Ran, Scratch, volano};

struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Sends all of a request but its body, and waits until the server wants that.
fn begin(address: &str, body: &str) -> TcpStream {
    let mut socket = TcpStream::connect(address).unwrap();
    let headers = "Host: localhost\r\nConnection: close\r\nExpect: 100-continue\r\nx-api-key: hush";
    let head = format!("POST /v1/messages HTTP/1.1\r\n{headers}\r\nContent-Length: {}", body.len());
    socket.write_all(format!("{head}\r\n\r\n").as_bytes()).unwrap();
    socket.read_exact(&mut [0; "HTTP/1.1 100 Continue\r\n\r\n".len()]).unwrap();
    socket
}

fn finish(mut socket: TcpStream, body: &str) -> String {
    socket.write_all(body.as_bytes()).unwrap();
    read_to_string(socket).unwrap()
}

#[test]
#[cfg(unix)]
fn it_listens_on_loopback_logs_no_prompt_and_answers_before_it_obeys_sigterm() {
    let model = Scratch::new();
    let mut command = volano("serve", model.path(), &["--port", "0", "--api-key", "hush"]);
    let mut server = KillOnDrop(command.stderr(Stdio::piped()).spawn().unwrap());
    let mut log = BufReader::new(server.0.stderr.take().unwrap());
    let mut logged = String::new();
    let mut wait_for = |phrase: &str| loop {
        assert_ne!(log.read_line(&mut logged).unwrap(), 0, "{logged}");
        if let Some((_, rest)) = logged.split_once(phrase) {
            break rest.trim().to_owned();
        }
    };
    let address = format!("127.0.0.1:{}", wait_for("listening on http://127.0.0.1:"));
    wait_for("ready on cpu");

    let bad = r#"{"messages": [], "max_tokens": "hush"}"#;
    assert!(finish(begin(&address, bad), bad).starts_with("HTTP/1.1 400"));
    let good = r#"{"messages": [{"role": "user", "content": "hush"}], "max_tokens": 9}"#;
    let running = begin(&address, good);
    let signal = Command::new("sh").args(["-c", &format!("kill {}", server.0.id())]).status();
    assert!(signal.unwrap().success());
    wait_for("stopping");
    assert!(finish(running, good).contains(r#""output_tokens":9"#));
    wait_for("generated=9");
    assert!(server.0.wait().unwrap().success());
    assert!(logged.contains("status=400") && !logged.contains("hush"), "{logged}");
}

#[test]
fn a_port_in_use_is_reported_before_the_model_is_looked_at() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let ran = Ran::new(volano("serve", "missing.gguf".as_ref(), &["--port", &port]), b"");
    ran.assert_refused(&["cannot listen", &port, "--port"]);
}

#[test]
fn a_model_that_does_not_load_ends_the_server() {
    let ran = Ran::new(volano("serve", "missing.gguf".as_ref(), &["--port", "0"]), b"");
    assert_eq!(ran.code, Some(1));
    assert!(ran.stderr.lines().last().unwrap().contains("missing.gguf"), "{}", ran.stderr);
}
