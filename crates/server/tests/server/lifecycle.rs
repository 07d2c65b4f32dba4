//! Loading, silence, crowds, clients that leave, and the ways to stop.

use std::io::{BufRead, BufReader, Write, read_to_string};
use std::{net::TcpStream, thread, time::Duration};

use serde_json::{Value, json};
use volano_server::ServeError;

use crate::client::{
    CHAT, COMPLETIONS, DIALECTS, MESSAGES, RESPONSES, Running, asking, eventually, joined,
};
use crate::scripted::{QUEUE, SLOTS};

fn load(server: &Running) -> usize {
    let statistics = server.chat.engine().statistics();
    statistics.running + statistics.waiting
}

/// Starts a request that would fill the context, which dropping the socket abandons.
fn endless(server: &Running, route: &str, prompt: &str, stream: bool) -> TcpStream {
    let more = json!({"stream": stream, "ignore_eos": true, "max_tokens": 5000});
    let body = asking(route, prompt, more).to_string();
    server.connect(route, body.len(), &body)
}

#[test]
fn it_is_unhealthy_until_the_model_is_loaded() {
    let server = Running::loading(|_| {});
    assert_eq!(server.get("/health").expect(503)["error"]["code"], "model_loading");
    assert_eq!(server.post(CHAT, &json!({})).headers["retry-after"], "1");
    assert_eq!(server.get("/version").expect(200)["version"], env!("CARGO_PKG_VERSION"));
    server.server.provide(server.chat.clone());
    server.get("/health").expect(200);
}

#[test]
fn a_stream_opens_before_prefill_and_keeps_beating() {
    let server = Running::with("Hi", |settings| settings.heartbeat = Duration::from_millis(5));
    server.model.script().paused = true;
    for (route, beat) in [
        (CHAT, ": keep-alive"),
        (COMPLETIONS, ": keep-alive"),
        (RESPONSES, "response.in_progress"),
        (MESSAGES, "ping"),
    ] {
        let mut stream = server.stream(route, &asking(route, "Hello", json!({})));
        assert!(stream.event().unwrap().is_object());
        for event in [(); 3].map(|()| stream.event().unwrap()) {
            assert_eq!(event.get("type").unwrap_or(&event), beat);
        }
    }
}

#[test]
fn a_client_that_leaves_during_decode_stops_its_work() {
    let server = Running::saying("Hi");
    server.model.script().step_time = Duration::from_millis(2);
    let generated = || server.chat.engine().statistics().generated_tokens;
    for (route, stream) in DIALECTS.into_iter().flat_map(|route| [(route, true), (route, false)]) {
        let (before, socket) = (generated(), endless(&server, route, "Hello", stream));
        eventually(|| generated() > before);
        drop(socket);
        eventually(|| load(&server) == 0);
        assert!(generated() - before < 2000, "{route} ran on");
    }
}

#[test]
fn a_client_that_leaves_during_prefill_finds_its_progress_again() {
    let server = Running::saying("Hi");
    for (letter, stream) in [("x", true), ("y", false)] {
        let prompt = letter.repeat(4000);
        *server.model.script() = Default::default();
        server.model.script().step_time = Duration::from_millis(50);
        let socket = endless(&server, CHAT, &prompt, stream);
        eventually(|| server.model.script().work >= 256);
        drop(socket);
        eventually(|| load(&server) == 0);
        assert!(server.model.script().work < 4000);
        server.model.script().step_time = Duration::ZERO;
        let retry = server.whole(CHAT, &asking(CHAT, &prompt, json!({})));
        assert!(retry["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64() >= Some(192));
    }
}

#[test]
fn a_full_queue_answers_429_until_a_waiting_client_leaves() {
    let server = Running::saying("Hi");
    server.model.script().step_time = Duration::from_millis(20);
    let join = |index| {
        let socket = endless(&server, CHAT, "Hello", index % 2 == 0);
        eventually(|| load(&server) == index + 1);
        socket
    };
    let mut sockets: Vec<_> = (0..SLOTS + QUEUE).map(join).collect();
    for route in DIALECTS {
        let refusal = server.stream(route, &asking(route, "Hello", json!({})));
        assert_eq!(refusal.headers["retry-after"], "1");
        assert_eq!(refusal.expect(429)["error"]["type"], "rate_limit_error");
    }
    sockets.truncate(SLOTS);
    eventually(|| load(&server) == SLOTS);
    assert_eq!(server.stream(CHAT, &asking(CHAT, "Hello", json!({}))).status, 200);
}

#[test]
fn a_batch_larger_than_the_queue_is_not_told_to_retry_for_ever() {
    let body = json!({"prompt": ["a", "b", "c", "d"], "n": 5});
    let server = Running::saying("Hi");
    server.model.script().paused = true;
    let error = server.post(COMPLETIONS, &body).expect(400);
    assert!(error["error"]["message"].as_str().unwrap().contains("the limit is 6"), "{error}");
}

#[test]
fn requests_that_do_not_fit_together_get_the_answers_that_they_would_alone() {
    let server = Running::saying("Hi");
    let ask = |letter: &str| {
        let more = json!({"max_tokens": 900, "ignore_eos": true, "temperature": 3, "seed": 1});
        let reply = server.whole(COMPLETIONS, &asking(COMPLETIONS, &letter.repeat(1500), more));
        reply["choices"].clone()
    };
    server.model.script().paused = true;
    let together = thread::scope(|scope| {
        let asked = ["x", "y"].map(|letter| scope.spawn(|| ask(letter)));
        eventually(|| load(&server) == 2);
        server.model.script().paused = false;
        asked.map(|thread| thread.join().unwrap())
    });
    assert_eq!(together, ["x", "y"].map(ask));
}

#[test]
fn shutdown_lets_running_requests_finish() {
    let mut server = Running::saying("Goodbye");
    server.model.script().paused = true;
    let stream = server.stream(CHAT, &asking(CHAT, "Hello", json!({})));
    server.ask_to_stop();
    eventually(|| TcpStream::connect(server.address).is_err());
    server.model.script().paused = false;
    assert_eq!(joined(&stream.events(), "/choices/0/delta/content"), "Goodbye");
    server.outcome().unwrap();
}

#[test]
fn a_client_that_stops_sending_is_dropped_but_one_that_waits_is_not() {
    let server = Running::with("Hi", |settings| settings.patience = Duration::from_millis(500));
    server.model.script().paused = true;
    let waiting = server.stream(CHAT, &asking(CHAT, "Hello", json!({})));
    let (silent, mut half_head) =
        [(); 2].map(|()| TcpStream::connect(server.address).unwrap()).into();
    half_head.write_all(b"POST /v1/mess").unwrap();
    assert!(read_to_string(server.connect(CHAT, 9, "{")).unwrap().starts_with("HTTP/1.1 408"));
    for socket in [silent, half_head] {
        assert_eq!(read_to_string(socket).unwrap(), "");
    }
    let mut trickle = server.connect(CHAT, 1 << 20, "{");
    eventually(|| trickle.write_all(b" ").is_err());
    server.model.script().paused = false;
    assert_eq!(joined(&waiting.events(), "/choices/0/delta/content"), "Hi");
}

#[test]
fn a_client_that_stops_reading_holds_up_neither_others_nor_shutdown() {
    let mut server = Running::with("Hi", |settings| settings.patience = Duration::from_secs(1));
    // Far more than the sockets' buffers hold.
    let more = json!({"n": 6, "top_logprobs": 20, "ignore_eos": true, "max_tokens": 2000});
    let stalled = server.stream(CHAT, &asking(CHAT, "Hello", more));
    eventually(|| load(&server) == 0);
    let reply = server.whole(CHAT, &asking(CHAT, "Hello", json!({})));
    assert_eq!(reply["choices"][0]["message"]["content"], "Hi");
    server.ask_to_stop();
    server.outcome().unwrap();
    drop(stalled);
}

#[test]
fn a_fault_during_shutdown_is_still_a_failure() {
    let mut server = Running::saying("Hi");
    server.model.script().paused = true;
    let stream = server.stream(CHAT, &asking(CHAT, "Hello", json!({})));
    server.ask_to_stop();
    server.model.script().broken = true;
    server.model.script().paused = false;
    assert!(stream.events().pop().unwrap()["error"].is_object());
    assert!(matches!(server.outcome(), Err(ServeError::Engine(_))));
}

#[test]
fn a_failed_engine_ends_streams_health_and_the_server() {
    let server = Running::saying("Hi");
    server.model.script().paused = true;
    let streams = DIALECTS.map(|route| server.stream(route, &asking(route, "Hello", json!({}))));
    let whole = endless(&server, CHAT, "Hello", false);
    eventually(|| load(&server) == DIALECTS.len() + 1);
    server.model.script().broken = true;
    server.model.script().paused = false;
    assert_eq!(
        BufReader::new(whole).lines().next().unwrap().unwrap(),
        "HTTP/1.1 500 Internal Server Error"
    );
    let errors = ["/error", "/error", "/response/error", "/error"];
    for (stream, pointer) in streams.into_iter().zip(errors) {
        let last: Value = stream.events().pop().unwrap();
        let message = &last.pointer(pointer).unwrap()["message"];
        assert_eq!(message, "the device failed: it fell off the bus");
    }
    assert_eq!(server.get("/health").expect(503)["error"]["code"], "engine_failed");
    assert!(matches!(server.outcome(), Err(ServeError::Engine(_))));
}

#[test]
fn metrics_have_vllm_s_names() {
    let server = Running::saying("Hi");
    for _ in 0..2 {
        server.whole(COMPLETIONS, &json!({"prompt": vec![1; 100]}));
    }
    eventually(|| load(&server) == 0);
    let text = server.get("/metrics").text();
    for (name, value) in [
        ("num_requests_running", 0.0),
        ("num_requests_waiting", 0.0),
        ("prompt_tokens_total", 200.0),
        ("generation_tokens_total", 6.0),
        ("num_preemptions_total", 0.0),
        ("prefix_cache_queries_total", 200.0),
        ("prefix_cache_hits_total", 64.0),
        ("spec_decode_num_draft_tokens_total", 0.0),
        ("time_to_first_token_seconds_count", 2.0),
        ("e2e_request_latency_seconds_count", 2.0),
    ] {
        let start = format!("vllm:{name}{{model_name=\"scripted\"}} ");
        let found = text.lines().find_map(|line| line.strip_prefix(&start)?.parse().ok());
        assert_eq!(found, Some(value), "{name} in {text}");
    }
    assert!(text.contains("volano:expert_read_bytes_total{model_name=\"scripted\"} 0"), "{text}");
}
