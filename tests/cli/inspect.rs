//! `volano inspect`.

use crate::scratch::{Ran, fixture, volano};

fn inspect(arguments: &[&str]) -> Ran {
    Ran::new(volano("inspect", &fixture("llama"), arguments), b"")
}

#[test]
fn it_describes_the_model_its_ops_and_its_plan() {
    let ran = inspect(&["--context", "100", "--cache-tokens", "640"]);
    for phrase in [
        "family      llama",
        // Two tables of 6,144, a norm of 64, and two layers of 62,336.
        "parameters  137,024",
        "norm, bias, gated activation",
        "for 640 tokens",
        "context     100 tokens",
        "launches",
    ] {
        assert!(ran.output().contains(phrase), "no {phrase:?} in {}", ran.stdout);
    }
}

#[test]
fn layers_that_are_alike_are_listed_once() {
    let ran = Ran::new(volano("inspect", &fixture("qwen3_moe"), &[]), b"");
    assert!(ran.output().contains("layers 0-1\n"), "{}", ran.stdout);
    assert_eq!(ran.stdout.matches("attention: ").count(), 1);
}

#[test]
fn a_model_that_does_not_fit_is_still_described() {
    let ran = inspect(&["--memory", "1KiB"]);
    assert!(ran.output().contains("parameters") && ran.output().contains("does not fit"));
}

#[test]
fn a_config_alone_is_described_as_its_weights_would_be() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(fixture("llama").join("config.json"), folder.path().join("config.json")).unwrap();
    let inspect = |arguments: &[&str]| Ran::new(volano("inspect", folder.path(), arguments), b"");
    let (own, other) = (inspect(&[]), inspect(&["--random-weights", "q6_k"]));
    for phrase in ["config alone", "parameters  137,024", "launches"] {
        assert!(own.output().contains(phrase) && other.output().contains(phrase), "{phrase}");
    }
    assert!(other.output().contains("rows of 64 are int6/32, because q6_k has blocks of 256"));
}
