//! Makes MiniJinja behave as Jinja does under transformers.

use std::sync::Arc;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Rest, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat;

use crate::tokenizer::Controls;

pub(super) fn environment(controls: &Arc<Controls>) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    // Debug information would copy messages into errors.
    environment.set_debug(false);
    environment.set_formatter(|output, _, value| Ok(output.write_str(&string(value))?));
    environment.add_filter("string", string);
    environment.add_filter("tojson", super::json::tojson);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
    environment.add_function("strftime_now", strftime_now);
    environment.add_test("sequence", is_collection);
    environment.add_test("iterable", is_collection);

    let controls = controls.clone();
    environment.set_unknown_method_callback(move |state, value, method, arguments| {
        match (value.as_str(), method, arguments) {
            // What is left on both sides of removed text might spell a control token.
            (Some(text), "replace", [from, to]) if to.as_str() == Some("") => {
                state.consume_fuel(text.len() as u64 / 64)?;
                Ok(controls.remove(text, &from.to_string()).into())
            }
            _ => pycompat::unknown_method_callback(state, value, method, arguments),
        }
    });
    environment.add_filter("replace", |state: &mut State, text: String, arguments: Rest<Value>| {
        Value::from(text).call_method(state, "replace", &arguments)
    });
    Ok(environment)
}

/// Gives `source` the line ends that Jinja reads, and turns transformers' `generation` blocks,
/// which only mark text for training, into plain scopes.
pub(super) fn source(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let is_padding = |c: char| c.is_whitespace() || c == '-' || c == '+';
    let statements = source.split_inclusive("{%").map(|piece| {
        match piece.split_once("%}").map(|(statement, _)| statement.trim_matches(is_padding)) {
            Some("generation" | "endgeneration") => piece.replacen("generation", "with", 1),
            _ => piece.to_owned(),
        }
    });
    statements.collect()
}

pub(super) fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// Python's `str`. For a float it takes an exponent where Rust's `Debug` does, but pads it.
pub(super) fn string(value: &Value) -> String {
    let is_float = value.is_number() && !value.is_integer();
    let Some(number) = is_float.then(|| f64::try_from(value.clone()).ok()).flatten() else {
        return value.to_string();
    };
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

fn strftime_now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(failure)
}

/// In Python, strings and maps are sequences too, and `None` cannot be iterated.
fn is_collection(value: &Value) -> bool {
    !matches!(value.kind(), ValueKind::None | ValueKind::Bool | ValueKind::Number)
}
