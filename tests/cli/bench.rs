//! `volano bench`, on a model that has no tokenizer.

use serde_json::Value;

use crate::scratch::{Ran, fixture, volano};

fn bench(arguments: &str) -> Ran {
    let arguments: Vec<_> = arguments.split(' ').collect();
    Ran::new(volano("bench", &fixture("llama"), &arguments), b"")
}

#[test]
fn a_sweep_prints_an_object_for_each_combination() {
    let ran = bench("--json --batch 1,20 --depth 0,70 --prompt 0,9 --generate 0,3");
    let mut workloads = std::collections::HashSet::new();
    for line in ran.output().lines() {
        let result: Value = serde_json::from_str(line).unwrap();
        let number = |key: &str| result[key].as_f64().unwrap();
        assert_eq!(number("prefill_tok_s") > 0.0, number("prompt") > 0.0);
        assert_eq!(number("decode_tok_s") > 0.0, number("generate") > 0.0);
        let mut runs: Vec<f64> = serde_json::from_value(result["decode_runs"].clone()).unwrap();
        runs.sort_by(f64::total_cmp);
        assert_eq!((runs.len(), runs[1]), (3, number("decode_tok_s")));
        workloads.insert(["batch", "depth", "prompt", "generate"].map(|key| number(key) as u32));
    }
    assert_eq!(workloads.len(), 16);
}

#[test]
fn the_table_has_a_heading_and_a_row() {
    let ran = bench("--prompt 0 --generate 4 --repeats 1");
    let lines: Vec<Vec<_>> = ran.output().lines().map(|l| l.split_whitespace().collect()).collect();
    assert_eq!(lines[0][..4], ["batch", "depth", "prompt", "generate"]);
    assert_eq!(lines[1][..5], ["1", "0", "0", "4", "-"]);
}

#[test]
fn a_workload_that_cannot_run_together_is_refused() {
    bench("--prompt 512").assert_refused(&["641", "256"]);
    bench("--prompt 50 --generate 8 --context 32").assert_refused(&["context of 59", "32"]);
    bench("--prompt 8 --generate 8 --batch 4 --cache-tokens 128").assert_refused(&["cache of 256"]);
    bench("--prompt 8 --generate 8 --batch 99999999999").assert_refused(&["does not fit"]);
    bench("--prompt 18446744073709551615").assert_refused(&["256"]);
}
