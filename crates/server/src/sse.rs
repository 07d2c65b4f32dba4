//! Server-sent events on their way to a client.

use serde_json::Value;

/// Takes a reply's events. It drops them unbuilt if the client wants the reply whole.
pub struct Sse(Option<Vec<u8>>);

impl Sse {
    pub fn new(streamed: bool) -> Self {
        Self(streamed.then(Vec::new))
    }

    pub fn is_streamed(&self) -> bool {
        self.0.is_some()
    }

    /// An event without a name.
    pub fn data(&mut self, data: impl FnOnce() -> Value) {
        if let Some(bytes) = &mut self.0 {
            bytes.extend(b"data: ");
            serde_json::to_writer(&mut *bytes, &data()).expect("a value can be written to memory");
            bytes.extend(b"\n\n");
        }
    }

    /// An event whose name is also the `type` in its data.
    pub fn event(&mut self, name: &str, fields: impl FnOnce() -> Value) {
        self.raw(&["event: ", name, "\n"]);
        self.data(|| {
            let mut data = fields();
            data["type"] = name.into();
            data
        });
    }

    pub fn raw(&mut self, pieces: &[&str]) {
        if let Some(bytes) = &mut self.0 {
            pieces.iter().for_each(|piece| bytes.extend(piece.as_bytes()));
        }
    }

    pub fn unsent(&self) -> usize {
        self.0.as_ref().map_or(0, Vec::len)
    }

    pub fn take(&mut self) -> Vec<u8> {
        self.0.as_mut().map(std::mem::take).unwrap_or_default()
    }
}
