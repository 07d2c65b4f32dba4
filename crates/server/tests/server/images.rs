//! Images in every dialect, and where they may come from. Every URL leads to a mock of our own.

use std::io::{BufRead, BufReader, Cursor, Write};
use std::net::TcpListener;
use std::sync::{Arc, atomic::AtomicUsize, atomic::Ordering::Relaxed};
use std::{fs, thread, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use image::{ImageFormat, RgbImage};
use serde_json::{Value, json};
use volano_chat::Image;
use volano_server::ImageSources;

use crate::client::{CHAT, MESSAGES, RESPONSES, Running};
use crate::scripted::Scripted;

const NOTE: &str = "[Here was an image, which this model cannot read.]";

/// An image that becomes this many tokens.
fn png(tokens: u32) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    RgbImage::new(8 * tokens, 8).write_to(&mut file, ImageFormat::Png).unwrap();
    file.into_inner()
}

fn data_url(bytes: &[u8]) -> String {
    format!("data:image/png;base64,{}", BASE64_STANDARD.encode(bytes))
}

fn seeing(images: ImageSources) -> Running {
    let running = Running::loading_model(Scripted::seeing(), |settings| settings.images = images);
    running.server.provide(running.chat.clone());
    running.say("Seen.");
    running
}

fn part(route: &str, url: &str) -> Value {
    match (route, url.split_once("base64,")) {
        (CHAT, _) => json!({"type": "image_url", "image_url": {"url": url, "detail": "auto"}}),
        (RESPONSES, _) => json!({"type": "input_image", "image_url": url}),
        (_, Some((_, data))) => {
            json!({"type": "image", "source": {"type": "base64", "data": data}})
        }
        _ => json!({"type": "image", "source": {"type": "url", "url": url}}),
    }
}

fn user(content: Value) -> Value {
    json!({"role": "user", "content": content})
}

fn body(route: &str, messages: &[Value]) -> Value {
    json!({if route == RESPONSES { "input" } else { "messages" }: messages})
}

fn showing(route: &str, url: &str) -> Value {
    body(route, &[user(json!([part(route, url)]))])
}

#[track_caller]
fn refusal(server: &Running, route: &str, url: &str) -> String {
    let error = server.stream(route, &showing(route, url)).expect(400);
    error["error"]["message"].as_str().unwrap().to_owned()
}

#[test]
fn images_keep_their_places_in_messages_and_results() {
    let server = seeing(ImageSources::default());
    let text = |text| json!({"type": "text", "text": text});
    for route in [CHAT, RESPONSES, MESSAGES] {
        let [one, two, three] = [1, 2, 3].map(|tokens| part(route, &data_url(&png(tokens))));
        let shown = json!([text("Shot:"), three]);
        let (call, result) = match route {
            CHAT => (
                json!({"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look"}}]}),
                json!({"role": "tool", "tool_call_id": "a", "content": shown}),
            ),
            RESPONSES => (
                json!({"type": "function_call", "call_id": "a", "name": "look"}),
                json!({"type": "function_call_output", "call_id": "a", "output": shown}),
            ),
            _ => (
                json!({"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look"}]}),
                user(
                    json!([{"type": "tool_result", "tool_use_id": "a", "is_error": true, "content": shown}]),
                ),
            ),
        };
        let asked = user(json!([text("A"), one, text("B"), text("C"), two]));
        let body = body(route, &[asked, call, result]);
        let usage = server.whole(route, &body)["usage"].clone();
        let heard = server.heard().replace("<|image|>", "#");
        assert!(heard.contains("user\nA(#)B\nC(##)<|im_end|>"), "{heard}");
        assert!(heard.contains("Shot:(###)<|im_end|>"), "{heard}");
        if route == MESSAGES {
            let read =
                ["input_tokens", "cache_read_input_tokens"].map(|key| usage[key].as_u64().unwrap());
            let counted = server.whole("/v1/messages/count_tokens", &body);
            assert_eq!(counted["input_tokens"], read[0] + read[1]);
        }
    }
}

#[test]
fn a_bad_image_is_refused_before_the_stream_and_spoils_no_later_turn() {
    let server = seeing(ImageSources::default());
    let whole = png(40);
    for (url, cause) in [
        (data_url(&whole[..whole.len() - 30]), "it is damaged"),
        (data_url(b"<svg/>"), "not a PNG, JPEG, WebP or GIF"),
        (data_url(b""), "not a PNG, JPEG, WebP or GIF"),
        ("data:image/png;base64,@@@".to_owned(), "not base64"),
        ("photo.png".to_owned(), "must start with data:"),
    ] {
        for route in [CHAT, RESPONSES, MESSAGES] {
            let message = refusal(&server, route, &url);
            assert!(
                message.contains("[0].content[0]` is an image") && message.contains(cause),
                "{message}"
            );
            let later = [user(json!([part(route, &url)])), user(json!("Never mind."))];
            server.whole(route, &body(route, &later));
            assert!(server.heard().contains(NOTE));
        }
    }
}

#[test]
fn base64_may_have_lines_and_lack_its_padding() {
    let server = seeing(ImageSources::default());
    let mut url = data_url(&[png(2), vec![0]].concat()).replace('=', "");
    url.insert_str(60, "\r\n");
    server.whole(CHAT, &showing(CHAT, &url));
}

#[test]
fn one_image_too_many_is_refused_and_spoils_no_later_turn() {
    let server = seeing(ImageSources::default());
    let images = |count| user(vec![part(CHAT, &data_url(&png(1))); count].into());
    for messages in [&[images(Image::MAX_COUNT + 1)][..], &[images(Image::MAX_COUNT), images(1)]] {
        let error = server.post(CHAT, &body(CHAT, messages)).expect(400);
        assert!(error.to_string().contains("at most 256 images"), "{error}");
        server.whole(CHAT, &body(CHAT, &[messages, &[user(json!("Go on."))]].concat()));
        assert_eq!(server.heard().matches(NOTE).count(), 1);
    }
}

#[test]
fn a_short_request_cannot_ask_for_endless_bytes_or_pixels() {
    let folder = tempfile::tempdir().unwrap();
    let padded = folder.path().join("padded.png");
    let mut file = fs::File::create(&padded).unwrap();
    file.write_all(&png(1)).and_then(|()| file.set_len(Image::MAX_BYTES as u64)).unwrap();
    // The start of a GIF of 8,192 by 8,192 pixels.
    let vast = data_url(b"GIF89a\0\x20\0\x20\0\0\0,\0\0\0\0\x01\0\x01\0\0\x02");
    let server = seeing(ImageSources { folders: vec![folder.path().into()], ..Default::default() });
    for (url, fitting) in [(format!("file://{}", padded.display()), 4), (vast, 8)] {
        let ask = |count| {
            let last = user(json!([part(CHAT, &data_url(&png(1)))]));
            server.post(CHAT, &body(CHAT, &[user(vec![part(CHAT, &url); count].into()), last]))
        };
        ask(fitting - 1).expect(200);
        assert!(ask(fitting).expect(400).to_string().contains("pixels in all"));
    }
}

/// A web server on loopback.
struct Mock {
    host: String,
    visits: Arc<AtomicUsize>,
}

impl Mock {
    /// It sends `head` and `body` to each visitor, and leaves the connection open.
    fn new(head: String, body: Vec<u8>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock =
            Self { host: listener.local_addr().unwrap().to_string(), visits: Arc::default() };
        let visits = mock.visits.clone();
        thread::spawn(move || {
            let mut open = Vec::new();
            for socket in listener.incoming().map_while(Result::ok) {
                visits.fetch_add(1, Relaxed);
                BufReader::new(&socket).lines().find(|line| line.as_ref().unwrap().is_empty());
                let head = format!("HTTP/1.1 {head}\r\nConnection: close\r\n\r\n");
                let _ = (&socket).write_all(&[head.as_bytes(), &body].concat());
                open.push(socket);
            }
        });
        mock
    }

    fn serving(body: Vec<u8>) -> Self {
        Self::new(format!("200 OK\r\nContent-Length: {}", body.len()), body)
    }

    fn redirecting(to: &Self) -> Self {
        Self::new(format!("302 Found\r\nContent-Length: 0\r\nLocation: {}", to.url()), Vec::new())
    }

    fn url(&self) -> String {
        format!("http://{}/image.png", self.host)
    }
}

fn fetching(mocks: &[&Mock]) -> ImageSources {
    ImageSources {
        hosts: mocks.iter().map(|mock| mock.host.clone()).collect(),
        ..Default::default()
    }
}

#[test]
fn only_listed_hosts_and_addresses_are_visited() {
    let mock = Mock::serving(png(2));
    let hop = Mock::redirecting(&mock);
    let hosts = |host: &str| ImageSources { hosts: vec![host.to_owned()], ..Default::default() };
    for (sources, url, cause) in [
        (ImageSources::default(), mock.url(), "does not fetch from 127.0.0.1"),
        (hosts("127.0.0.1"), mock.url(), "does not fetch from 127.0.0.1"),
        (hosts("*"), mock.url(), "not at a public address"),
        (fetching(&[&hop]), hop.url(), "does not fetch from 127.0.0.1"),
        (
            hosts(&mock.host.replace("127.0.0.1", "localhost")),
            mock.url().replace("127.0.0.1", "localhost"),
            "not at a public address",
        ),
    ] {
        let message = refusal(&seeing(sources), CHAT, &url);
        assert!(message.contains(cause), "{message}");
    }
    assert_eq!([&mock, &hop].map(|mock| mock.visits.load(Relaxed)), [0, 1]);

    let server = seeing(fetching(&[&mock, &hop]));
    for route in [CHAT, RESPONSES, MESSAGES] {
        server.whole(route, &showing(route, &hop.url()));
        assert!(server.heard().contains("(<|image|><|image|>)"));
    }
}

#[test]
fn a_fetch_is_bounded_in_bytes_and_in_time() {
    let huge = Mock::new("200 OK\r\nContent-Length: 1000000000".to_owned(), Vec::new());
    let endless = Mock::new("200 OK".to_owned(), vec![0; Image::MAX_BYTES + 1]);
    let missing = Mock::new("404 Not Found\r\nContent-Length: 0".to_owned(), Vec::new());
    let server = seeing(fetching(&[&huge, &endless, &missing]));
    for (mock, cause) in [(huge, "limit of 64 MiB"), (endless, "limit of 64 MiB"), (missing, "404")]
    {
        assert!(refusal(&server, CHAT, &mock.url()).contains(cause));
    }
    let stalled = Mock::new("200 OK\r\nContent-Length: 100".to_owned(), Vec::new());
    let server =
        seeing(ImageSources { timeout: Duration::from_millis(50), ..fetching(&[&stalled]) });
    assert!(refusal(&server, CHAT, &stalled.url()).contains("timeout"));
}

#[test]
fn only_files_under_listed_folders_are_opened() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("shown");
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("a b.png"), png(2)).unwrap();
    fs::write(root.path().join("shown.png"), png(2)).unwrap();
    #[cfg(unix)]
    std::os::unix::fs::symlink(root.path().join("shown.png"), folder.join("link.png")).unwrap();
    let url = |rest| format!("file://{}{rest}", folder.display());
    let closed = refusal(&seeing(ImageSources::default()), CHAT, &url("/a%20b.png"));
    assert!(closed.contains("--image-folder"));

    let server = seeing(ImageSources { folders: vec![folder.clone()], ..Default::default() });
    server.whole(CHAT, &showing(CHAT, &url("/a%20b.png")));
    for rest in ["", ".png", "/../shown.png", "/%2e%2e/shown.png", "/link.png", "/absent.png"] {
        assert_eq!(refusal(&server, CHAT, &url(rest)), closed);
    }
}
