//! A server on a port of its own, and a client for it.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use tokio::sync::oneshot;
use ureq::http::{HeaderMap, Request};
use volano_chat::Chat;
use volano_server::{ServeError, Server, Settings};

use crate::scripted::{END, Scripted};

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";
pub const DIALECTS: [&str; 4] = [CHAT, COMPLETIONS, RESPONSES, MESSAGES];

/// Reasoning, text and two calls.
pub const BUSY_REPLY: &str = "<think>\nI need files.\n</think>\n\nReading.\n\
    <tool_call>\n{\"name\": \"read\", \"arguments\": {\"path\": \"a é\"}}\n</tool_call>\n\
    <tool_call>\n{\"name\": \"read\", \"arguments\": {\"path\": \"b\"}}\n</tool_call>";

/// Only a test that fails waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

pub fn path_schema() -> Value {
    json!({"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]})
}

/// A body that asks `text` in any dialect, with more fields.
pub fn asking(route: &str, text: &str, more: Value) -> Value {
    let body = match route {
        COMPLETIONS => json!({"prompt": text}),
        RESPONSES => json!({"input": text}),
        _ => json!({"messages": [{"role": "user", "content": text}]}),
    };
    with(body, more)
}

pub fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

/// The strings at `pointer`, one after another.
pub fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

/// The events' types, with each run of one type given once.
pub fn types(events: &[Value]) -> Vec<&str> {
    let mut types: Vec<_> = events.iter().map(|event| event["type"].as_str().unwrap()).collect();
    types.dedup();
    types
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "it never came true");
        thread::sleep(Duration::from_millis(2));
    }
}

pub struct Running {
    pub model: Scripted,
    pub chat: Chat,
    pub server: Server,
    pub address: SocketAddr,
    shutdown: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<Result<(), ServeError>>>,
}

impl Running {
    /// A server whose model answers `reply` and ends its turn.
    pub fn saying(reply: &str) -> Self {
        Self::with(reply, |_| {})
    }

    pub fn with(reply: &str, configure: impl FnOnce(&mut Settings)) -> Self {
        let running = Self::loading(configure);
        running.server.provide(running.chat.clone());
        running.say(reply);
        running
    }

    pub fn loading(configure: impl FnOnce(&mut Settings)) -> Self {
        Self::loading_model(Scripted::default(), configure)
    }

    pub fn loading_model(model: Scripted, configure: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = Settings { heartbeat: PATIENCE, ..Settings::new("scripted") };
        configure(&mut settings);
        let server = Server::new(settings);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let address = listener.local_addr().unwrap();
        let ((shutdown, asked), served) = (oneshot::channel(), server.clone());
        let thread = thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(async {
                served.run(listener.try_into()?, async { drop(asked.await) }).await
            })
        });
        let (shutdown, thread) = (Some(shutdown), Some(thread));
        Self { chat: model.chat(), model, server, address, shutdown, thread }
    }

    pub fn say(&self, reply: &str) {
        let tokens = self.chat.codec().tokenizer().encode(reply).unwrap();
        self.model.script().reply = [tokens, vec![END]].concat();
    }

    /// The last prompt that the model read.
    pub fn heard(&self) -> String {
        self.chat.codec().tokenizer().decode(&self.model.script().heard)
    }

    pub fn ask_to_stop(&mut self) {
        self.shutdown = None;
    }

    pub fn outcome(mut self) -> Result<(), ServeError> {
        self.thread.take().unwrap().join().unwrap()
    }

    pub fn send(&self, method: &str, route: &str, headers: &[(&str, &str)], body: &str) -> Answer {
        let config = ureq::config::Config::builder().http_status_as_error(false).proxy(None);
        let agent = config.timeout_global(Some(PATIENCE)).build().new_agent();
        let request =
            Request::builder().method(method).uri(format!("http://{}{route}", self.address));
        let request =
            headers.iter().fold(request, |request, &(name, text)| request.header(name, text));
        let answer = match method {
            "POST" => agent.run(request.body(body).unwrap()),
            _ => agent.run(request.body(()).unwrap()),
        };
        let (head, body) = answer.unwrap().into_parts();
        Answer {
            status: head.status.as_u16(),
            headers: head.headers,
            body: BufReader::new(body.into_reader()),
        }
    }

    pub fn get(&self, route: &str) -> Answer {
        self.send("GET", route, &[], "")
    }

    pub fn post(&self, route: &str, body: &Value) -> Answer {
        self.send("POST", route, &[], &body.to_string())
    }

    #[track_caller]
    pub fn whole(&self, route: &str, body: &Value) -> Value {
        self.post(route, body).expect(200)
    }

    /// Returns once the headers have come.
    pub fn stream(&self, route: &str, body: &Value) -> Answer {
        self.post(route, &with(body.clone(), json!({"stream": true})))
    }

    /// Sends the start of a request whose body has `length` bytes, and reads nothing.
    pub fn connect(&self, route: &str, length: usize, body: &str) -> TcpStream {
        let mut socket = TcpStream::connect(self.address).unwrap();
        let head = format!("POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}");
        socket.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
        socket
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.model.script().paused = false;
    }
}

pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    body: BufReader<ureq::BodyReader<'static>>,
}

impl Answer {
    pub fn text(self) -> String {
        std::io::read_to_string(self.body).unwrap()
    }

    #[track_caller]
    pub fn expect(self, status: u16) -> Value {
        let (got, text) = (self.status, self.text());
        assert_eq!(got, status, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    /// The next event's data. A comment and `[DONE]` are strings.
    pub fn event(&mut self) -> Option<Value> {
        assert_eq!(self.headers["content-type"], "text/event-stream", "status {}", self.status);
        let lines = self.body.by_ref().lines().map(Result::unwrap);
        let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let data = lines.last()?.trim_start_matches("data: ");
        let data = serde_json::from_str(data).unwrap_or_else(|_| Value::from(data));
        assert_eq!(lines[0].strip_prefix("event: "), data["type"].as_str());
        Some(data)
    }

    pub fn events(mut self) -> Vec<Value> {
        std::iter::from_fn(|| self.event()).collect()
    }
}
