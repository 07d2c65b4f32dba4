//! Shows a step's profile, as a table or as JSON.

use std::io::{self, Write};

use serde_json::{Value, json};
use volano::bench::{OpProfile, Profile};

/// What the device can do at best.
#[derive(clap::Args)]
pub struct Ceilings {
    /// The device's memory bandwidth in GB/s, for --profile to compare with
    #[arg(long, value_name = "GB/S", requires = "profile", value_parser = positive)]
    bandwidth: Option<f64>,
    /// The device's arithmetic in TFLOP/s, likewise
    #[arg(long, value_name = "TFLOP/S", requires = "profile", value_parser = positive)]
    flops: Option<f64>,
}

/// The table's columns: a heading, a key of the JSON, a factor, and the decimals.
const COLUMNS: [(&str, &str, f64, usize); 9] = [
    ("ops", "count", 1.0, 0),
    ("time us", "seconds", 1e6, 1),
    ("time %", "share", 100.0, 1),
    ("MB", "bytes", 1e-6, 2),
    ("GB/s", "gb_s", 1.0, 1),
    ("% of max", "bandwidth_share", 100.0, 1),
    ("GFLOP", "flops", 1e-9, 3),
    ("TFLOP/s", "tflop_s", 1.0, 3),
    ("% of max", "flops_share", 100.0, 1),
];

impl Ceilings {
    pub fn json(&self, profile: &Profile) -> Value {
        let (ops, total) = self.figures(profile);
        json!({ "sequences": profile.sequences, "tokens": profile.tokens, "ops": ops, "total": total })
    }

    pub fn write_table(
        &self,
        out: &mut impl Write,
        stage: &str,
        profile: &Profile,
    ) -> io::Result<()> {
        let (ops, total) = self.figures(profile);
        let columns = || COLUMNS.iter().filter(|column| !total[column.1].is_null());
        let Profile { sequences, tokens, .. } = profile;
        writeln!(out, "\nLast {stage} step (sequences {sequences}, tokens {tokens})")?;
        writeln!(
            out,
            "{}",
            columns().map(|column| format!("{:>10}", column.0)).collect::<String>()
        )?;
        for op in ops.iter().chain([&total]) {
            for &(_, key, factor, decimals) in columns() {
                write!(out, " {:9.decimals$}", op[key].as_f64().unwrap_or(0.0) * factor)?;
            }
            writeln!(out, "  {}", op["name"].as_str().unwrap_or_default())?;
        }
        writeln!(out)
    }

    /// Those of each kind of op, and those of all together.
    fn figures(&self, Profile { ops, .. }: &Profile) -> (Vec<Value>, Value) {
        let total = OpProfile {
            name: "total".to_owned(),
            count: ops.iter().map(|op| op.count).sum(),
            time: ops.iter().map(|op| op.time).sum(),
            work: ops.iter().map(|op| op.work).sum(),
        };
        let figures = |OpProfile { name, count, time, work }: &OpProfile| {
            let seconds = time.as_secs_f64();
            let rate = |amount: f64| if seconds > 0.0 { amount / seconds } else { 0.0 };
            let (gb_s, tflop_s) = (rate(work.bytes) / 1e9, rate(work.flops) / 1e12);
            json!({
                "name": name,
                "count": count,
                "seconds": seconds,
                "share": time.div_duration_f64(total.time),
                "bytes": work.bytes.round(),
                "flops": work.flops.round(),
                "gb_s": gb_s,
                "tflop_s": tflop_s,
                "bandwidth_share": self.bandwidth.map(|ceiling| gb_s / ceiling),
                "flops_share": self.flops.map(|ceiling| tflop_s / ceiling),
            })
        };
        (ops.iter().map(figures).collect(), figures(&total))
    }
}

fn positive(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number: &f64| number.is_finite() && *number > 0.0);
    number.ok_or("it must be a number above zero")
}
