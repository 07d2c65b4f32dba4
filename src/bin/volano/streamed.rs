//! What the caches of streamed experts did, in words and in JSON.

use std::fmt;

use bytesize::ByteSize;
use serde_json::{Value, json};
use volano::Traffic;

pub struct Streamed {
    traffic: Traffic,
    tokens: u64,
    hit_rate: f64,
}

impl Streamed {
    /// The `traffic` of so many `tokens`, unless no streamed expert was used.
    pub fn new(traffic: Traffic, tokens: usize) -> Option<Self> {
        Some(Self { traffic, tokens: tokens as u64, hit_rate: traffic.hit_rate()? })
            .filter(|_| tokens > 0)
    }

    pub fn json(&self) -> Value {
        let Self { traffic, tokens, hit_rate } = self;
        json!({
            "hit_rate": hit_rate,
            "prefetch_rate": traffic.prefetched as f64 / traffic.uses as f64,
            "read_bytes_per_token": traffic.bytes_read / tokens,
            "copied_bytes_per_token": traffic.bytes_copied / tokens,
        })
    }
}

impl fmt::Display for Streamed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { traffic, tokens, hit_rate } = self;
        let [read, copied] =
            [traffic.bytes_read, traffic.bytes_copied].map(|n| ByteSize(n / tokens));
        write!(f, "{:.0}% of experts cached, {read} read", 100.0 * hit_rate)?;
        if traffic.bytes_copied > 0 {
            write!(f, " and {copied} copied")?;
        }
        write!(f, " a token")
    }
}
