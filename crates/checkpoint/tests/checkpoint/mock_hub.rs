//! A hub on loopback with one repository, `org/repo`.

use std::{
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
    thread,
};

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};
use volano_checkpoint::Hub;

pub const TOKEN: &str = "open-sesame";

#[derive(Default)]
pub struct State {
    pub files: Vec<(String, Vec<u8>)>,
    /// Each request's path, and the byte that it started from.
    pub requests: Vec<(String, usize)>,
    /// Files are served only to holders of [`TOKEN`].
    pub gated: bool,
    /// No byte of a file past this one is sent.
    pub cut_at: Option<usize>,
    pub ignores_ranges: bool,
    /// Requests whose path has this in it get a server error.
    pub failing: Option<&'static str>,
}

pub struct MockHub {
    pub hub: Hub,
    state: Arc<Mutex<State>>,
    _cache: TempDir,
}

impl MockHub {
    pub fn new(files: &[(&str, &[u8])]) -> Self {
        let files = files.iter().map(|&(name, bytes)| (name.to_owned(), bytes.to_vec())).collect();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let (listener, cache) = (TcpListener::bind("127.0.0.1:0").unwrap(), tempdir().unwrap());
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let shared = state.clone();
        thread::spawn(move || {
            listener.incoming().for_each(|stream| shared.lock().unwrap().serve(stream.unwrap()))
        });
        let hub = Hub { endpoint, cache: cache.path().to_owned(), token: None, offline: false };
        Self { hub, state, _cache: cache }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The files asked for since the last call, each with the byte that it started from.
    pub fn downloads(&self) -> Vec<String> {
        let name = |(path, from): (String, usize)| {
            Some(format!("{}@{from}", path.strip_prefix("/org/repo/resolve/c0ffee/")?))
        };
        self.state().requests.drain(..).filter_map(name).collect()
    }
}

impl State {
    fn serve(&mut self, mut stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let lines: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let header = |start: &str| lines.iter().find_map(|line| line.strip_prefix(start));
        let path = lines[0].split(' ').nth(1).unwrap().replace("%20", " ");
        let range = header("range: bytes=").filter(|_| !self.ignores_ranges);
        let from = range.map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
        self.requests.push((path.clone(), from));

        let name = path.strip_prefix("/org/repo/resolve/c0ffee/");
        let file = self.files.iter().find(|file| Some(&*file.0) == name);
        let listing = |parity| -> Vec<u8> {
            let entries = self.files.iter().enumerate().skip(parity).step_by(2);
            let entry = |(index, (path, bytes)): (usize, &(String, Vec<u8>))| json!({ "type": "file", "path": path, "size": bytes.len(), "oid": format!("{index}") });
            entries.map(entry).collect::<Value>().to_string().into_bytes()
        };
        let (head, body) = match (path.strip_prefix("/api/models/org/repo/"), file) {
            _ if self.failing.is_some_and(|part| path.contains(part)) => ("503 Down", vec![0; 4]),
            (Some("revision/main"), _) => ("200 OK", br#"{"sha": "c0ffee"}"#.to_vec()),
            (Some("tree/c0ffee?page=2"), _) => ("200 OK", listing(1)),
            (Some(_), _) => ("200 OK\r\nlink: </tree?page=2>; rel=\"next\"", listing(0)),
            (_, None) => ("401 Unauthorized", vec![]),
            _ if self.gated && header("authorization: Bearer ") != Some(TOKEN) => {
                ("401 Unauthorized\r\nx-error-code: GatedRepo", vec![])
            }
            (_, Some((_, bytes))) if from > 0 => ("206 Partial Content", bytes[from..].to_vec()),
            (_, Some((_, bytes))) => ("200 OK", bytes.clone()),
        };
        let length = body.len();
        let sent = file.and(self.cut_at).map_or(length, |cut| length.min(cut - from));
        let head =
            format!("HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n");
        // The client may hang up first.
        let _ = stream.write_all(&[head.as_bytes(), &body[..sent]].concat());
    }
}
