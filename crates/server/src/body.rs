//! JSON bodies, and the limits on those that come in.

use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde_json::Value;

use crate::failure::Failure;

pub const MAX_BYTES: usize = 64 << 20;
const MAX_DEPTH: usize = 100;
/// A parsed value takes many times the two bytes that it can be written in.
const MAX_VALUES: usize = 4_000_000;

pub fn respond(value: &Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], value.to_string()).into_response()
}

pub fn parse(mut bytes: Vec<u8>) -> Result<Value, Failure> {
    screen(&mut bytes)?;
    match serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes)) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(refuse("must be a JSON object")),
        Err(cause) => Err(refuse(format_args!("is not valid JSON: {cause}"))),
    }
}

/// Applies the limits before anything is built, and mends escapes on the way.
fn screen(json: &mut [u8]) -> Result<(), Failure> {
    let (mut at, mut depth, mut values, mut in_string) = (0, 0_usize, 1, false);
    while let Some(&byte) = json.get(at) {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => at += mend_escape(&mut json[at..]) - 1,
            _ if in_string => {}
            b'[' | b'{' => (depth, values) = (depth + 1, values + 1),
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' => values += 1,
            _ => {}
        }
        if depth > MAX_DEPTH {
            return Err(refuse(format_args!("is nested deeper than the limit of {MAX_DEPTH}")));
        }
        if values > MAX_VALUES {
            return Err(refuse(format_args!("has more values than the limit of {MAX_VALUES}")));
        }
        at += 1;
    }
    Ok(())
}

/// Returns how many bytes to pass over. A JavaScript agent that cuts a tool's output in the middle
/// of an emoji sends half a surrogate pair in every later turn, so that becomes U+FFFD.
fn mend_escape(json: &mut [u8]) -> usize {
    const LENGTH: usize = br"\u0000".len();
    let unit = |at: usize| {
        let digits = json.get(at..at + LENGTH)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    match (unit(0), unit(LENGTH)) {
        (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => 2 * LENGTH,
        (Some(0xd800..0xe000), _) => {
            json[..LENGTH].copy_from_slice(br"\ufffd");
            LENGTH
        }
        _ => 2,
    }
}

pub fn refuse(problem: impl std::fmt::Display) -> Failure {
    Failure::BadRequest(format!("the body {problem}"))
}
