//! The chat page: a few static files, which hold nothing of the model and so need no key.

use axum::http::header;
use axum::response::{IntoResponse, Response};

/// The page may load only these files and talk only to this server, and no string can become markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

const SCRIPT: &str = "text/javascript; charset=utf-8";

pub struct File {
    pub path: &'static str,
    kind: &'static str,
    text: &'static str,
}

macro_rules! asset {
    ($name:literal, $kind:expr) => {
        File {
            path: concat!("/page/", $name),
            kind: $kind,
            text: include_str!(concat!("../page/", $name)),
        }
    };
}

pub static FILES: [File; 8] = [
    File { path: "/", ..asset!("index.html", "text/html; charset=utf-8") },
    asset!("style.css", "text/css; charset=utf-8"),
    asset!("icon.svg", "image/svg+xml"),
    asset!("chat.js", SCRIPT),
    asset!("api.js", SCRIPT),
    asset!("turns.js", SCRIPT),
    asset!("markdown.js", SCRIPT),
    asset!("element.js", SCRIPT),
];

impl File {
    pub fn respond(&self) -> Response {
        let headers = [
            (header::CONTENT_TYPE, self.kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        (headers, self.text).into_response()
    }
}
