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
        "layers 0-1\n",
        "norm, bias, gated activation",
        "for 640 tokens",
        "context     100 tokens",
        "launches",
    ] {
        assert!(ran.output().contains(phrase), "no {phrase:?} in {}", ran.stdout);
    }
    assert_eq!(ran.stdout.matches("attention: 4 heads over 2").count(), 1);
}

#[test]
fn a_model_that_does_not_fit_is_still_described() {
    let ran = inspect(&["--memory", "1KiB"]);
    assert_eq!(ran.code, Some(1));
    assert!(ran.stdout.contains("parameters") && ran.stderr.contains("does not fit"));
}
