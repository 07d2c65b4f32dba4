//! `volano bench --image`: the time that a vision tower takes.

use std::io::{self, Write};

use serde_json::json;
use volano::{
    Opened,
    bench::{ImageSize, TowerBench, TowerTiming},
};

use super::{Bench, median};
use crate::{Failure, note};

impl Bench {
    pub(super) fn time_tower(&self, model: &Opened) -> Result<(), Failure> {
        let mut bench = TowerBench::load(model, &self.image)?;
        note(format_args!("running on {}", model.device()));
        let mut out = io::stdout().lock();
        if !self.json {
            writeln!(out, " width  height  tokens          ms   TFLOP/s")?;
        }
        for &size @ ImageSize { width, height } in &self.image {
            let TowerTiming { tokens, flops, .. } = bench.measure(size)?;
            let timings = (0..self.repeats.get()).map(|_| bench.measure(size));
            let runs = timings.map(|timing| timing.map(|timing| timing.time.as_secs_f64() * 1e3));
            let runs = runs.collect::<Result<Vec<_>, _>>()?;
            let (ms, tflop_s) = (median(&runs), flops / median(&runs) / 1e9);
            if self.json {
                let own = json!({
                    "width": width,
                    "height": height,
                    "image_tokens": tokens,
                    "tower_ms": ms,
                    "tower_tflop_s": tflop_s,
                    "tower_runs": runs,
                });
                writeln!(out, "{}", self.described(model, own))?;
            } else {
                writeln!(out, "{width:6} {height:7} {tokens:7} {ms:11.2} {tflop_s:9.3}")?;
            }
        }
        Ok(())
    }
}

pub(super) fn image_size(text: &str) -> Result<ImageSize, &'static str> {
    let parse = |(width, height): (&str, &str)| {
        Some(ImageSize { width: width.parse().ok()?, height: height.parse().ok()? })
    };
    text.split_once('x').and_then(parse).ok_or("it must be a width and a height, as in 1024x768")
}
