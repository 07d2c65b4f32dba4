//! The JSON in tool calls, as it streams.

use serde_json::Value;

use super::Reader;

/// Follows the strings and brackets of one value, and leaves its other rules to the client.
#[derive(Default)]
struct Scan {
    depth: usize,
    quoted: bool,
    escaped: bool,
}

impl Scan {
    /// The next piece of the value. Models write raw line ends in strings, which it escapes.
    async fn next(&mut self, reader: &mut Reader) -> Option<String> {
        let piece = reader.next().await?;
        match piece.as_str() {
            _ if std::mem::take(&mut self.escaped) => {}
            "\"" => self.quoted = !self.quoted,
            "\\" if self.quoted => self.escaped = true,
            _ if self.quoted => return Some(escape(&piece)),
            "{" | "[" => self.depth += 1,
            "}" | "]" => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        Some(piece)
    }

    fn is_open(&self) -> bool {
        self.quoted || self.depth > 0
    }
}

/// `text` as it is written between the quotes of a JSON string.
pub(crate) fn escape(text: &str) -> String {
    let quoted = quote(text);
    quoted[1..quoted.len() - 1].to_owned()
}

pub(crate) fn quote(text: &str) -> String {
    Value::from(text).to_string()
}

/// `text` as JSON, if it is that or one of the constants that templates print as Python does.
pub(crate) fn parse(text: &str) -> Option<Value> {
    match text.trim() {
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Value::Null),
        json => serde_json::from_str(json).ok(),
    }
}

/// Reads a whole value.
async fn value(reader: &mut Reader) -> Option<Value> {
    reader.space().await;
    if !reader.sees(&["\"", "{", "["]).await {
        return parse(&reader.take_while(|c| c.is_alphanumeric() || "+-.".contains(c)).await);
    }
    let mut scan = Scan::default();
    let mut json = scan.next(reader).await?;
    while scan.is_open() {
        json += &scan.next(reader).await?;
    }
    parse(&json)
}

/// Streams the object of the open call's arguments, and ends the call.
pub(crate) async fn arguments(reader: &mut Reader) -> Option<()> {
    reader.space().await;
    if !reader.sees(&["{"]).await {
        let arguments = value(reader).await?;
        return whole_arguments(reader, arguments);
    }
    let mut scan = Scan::default();
    loop {
        let piece = scan.next(reader).await?;
        reader.arguments(piece);
        if !scan.is_open() {
            reader.end_call();
            return Some(());
        }
    }
}

/// Some models write the object inside a string, or null for an empty one.
fn whole_arguments(reader: &mut Reader, arguments: Value) -> Option<()> {
    let json = match arguments {
        Value::Null => "{}".to_owned(),
        Value::String(json) => parse(&json).filter(Value::is_object)?.to_string(),
        Value::Object(_) => arguments.to_string(),
        _ => return None,
    };
    reader.arguments(json);
    reader.end_call();
    Some(())
}

/// Reads a call that is one object of its name and its arguments, in either order. Where nothing
/// else marks it as a call, `known_only` has it name one of the tools.
pub(crate) async fn call(reader: &mut Reader, known_only: bool) -> Option<()> {
    let (mut named, mut ended, mut early) = (false, false, Value::Null);
    reader.expect("{").await?;
    while !reader.eat_spaced("}").await {
        reader.eat_spaced(",").await;
        let key = value(reader).await?;
        reader.expect(":").await?;
        match key.as_str()? {
            "name" if !named => {
                let name = value(reader).await?.as_str()?.to_owned();
                if name.is_empty() || (known_only && reader.tool(&name).is_none()) {
                    return None;
                }
                reader.start_call(name);
                named = true;
            }
            "arguments" | "parameters" if !named => early = value(reader).await?,
            "arguments" | "parameters" if !ended => {
                arguments(reader).await?;
                ended = true;
            }
            key if named || matches!(key, "type" | "id") => drop(value(reader).await?),
            _ => return None,
        }
    }
    if named && !ended { whole_arguments(reader, early) } else { named.then_some(()) }
}
