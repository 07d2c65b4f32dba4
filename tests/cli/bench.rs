//! `volano bench`, on a model that has no tokenizer.

use serde_json::Value;

use crate::scratch::{Ran, Scratch, fixture, volano};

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

#[test]
fn a_config_is_timed_with_random_weights_in_any_format() {
    let config = fixture("llama").join("config.json");
    for format in ["bf16", "q8_0", "q4_k", "q6_k", "mxfp4", "fp8", "nvfp4", "awq", "mlx4"] {
        let arguments = ["--prompt=8", "--generate=4", "--json", "--random-weights", format];
        let ran = Ran::new(volano("bench", &config, &arguments), b"");
        let result: Value = serde_json::from_str(ran.output()).unwrap();
        assert_eq!(result["random_weights"], format);
        assert!(result["decode_tok_s"].as_f64().unwrap() > 0.0);
        let fits = ["bf16", "q8_0", "mxfp4", "nvfp4", "mlx4"].contains(&format);
        assert_eq!(ran.stderr.contains("has blocks of"), !fits, "{}", ran.stderr);
    }
    assert!(bench("--random-weights q9").stderr.contains("q4_k"));
}

#[test]
fn experts_that_do_not_fit_are_streamed_and_their_traffic_is_shown() {
    let files = Scratch::of("qwen3_moe");
    files.configure("num_experts", 256.into());
    files.configure("moe_intermediate_size", 256.into());
    let command = |action, own: &[&str]| {
        let arguments = [&["--memory=40MB", "--random-weights=bf16"], own].concat();
        Ran::new(volano(action, files.path(), &arguments), b"").output().to_owned()
    };
    assert!(command("inspect", &[]).contains("of 512 at a time"));
    let workload = ["--prompt=100", "--generate=4", "--repeats=1", "--json"];
    assert!(command("bench", &workload[..3]).contains("of experts cached"));
    let result: Value = serde_json::from_str(&command("bench", &workload)).unwrap();
    for stage in ["prefill_experts", "decode_experts"] {
        assert!((0.0..=1.0).contains(&result[stage]["hit_rate"].as_f64().unwrap()), "{result}");
        assert_eq!(result[stage]["copied_bytes_per_token"], 0);
    }
}

#[test]
fn a_tower_is_timed_on_sizes_that_it_takes_as_they_are() {
    let time = |size| {
        Ran::new(volano("bench", &fixture("vision/qwen3_5"), &["--json", "--image", size]), b"")
    };
    let result: Value = serde_json::from_str(time("64x32").output()).unwrap();
    assert!(result["image_tokens"].as_u64().unwrap() > 0, "{result}");
    assert!(result["tower_ms"].as_f64().unwrap() > 0.0, "{result}");
    time("63x32").assert_refused(&["63x32", "multiples"]);
    time("6400000x6400000").assert_refused(&["squares"]);
    bench("--image 64x32").assert_refused(&["no vision tower"]);
}

#[test]
fn a_profile_accounts_for_each_stage() {
    let ran = bench("--json --profile --bandwidth 50 --batch 3,2 --prompt 10 --generate 4");
    let result: Value = serde_json::from_str(ran.output().lines().nth(1).unwrap()).unwrap();
    for (stage, tokens) in [("prefill_profile", 20), ("decode_profile", 2)] {
        let profile = &result[stage];
        assert_eq!((&profile["sequences"], &profile["tokens"]), (&2.into(), &tokens.into()));
        let ops = profile["ops"].as_array().unwrap();
        let named = |part| ops.iter().find(|op| op["name"].as_str().unwrap().contains(part));
        assert_eq!(named("sample").unwrap()["bytes"], 2.0 * 96.0 * 4.0);
        let gated = named("gated activation").unwrap();
        let number = |key: &str| gated[key].as_f64().unwrap();
        // Two layers, each with two matrices of 64 by 64. The last sees only the tokens with logits.
        let flops = f64::from((tokens + 2) * 4 * 64 * 64);
        assert_eq!((number("count"), number("flops")), (2.0, flops));
        assert!(number("seconds") > 0.0 && gated["flops_share"].is_null());
        assert!((number("bandwidth_share") * 50.0 / number("gb_s") - 1.0).abs() < 1e-9);
    }
    let table = bench("--profile --prompt 0 --generate 2");
    assert!(
        table.output().contains("Last decode step") && !table.output().contains("Last prefill")
    );
}
