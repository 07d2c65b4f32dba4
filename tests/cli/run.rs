//! `volano run`.

use std::{io, process::Command};

use crate::scratch::{Ran, Scratch, volano};

const SEEDED: [&str; 4] = ["--seed", "7", "--max-tokens", "30"];

fn reply(model: &Scratch, arguments: &[&str]) -> String {
    model.run(&[arguments, &SEEDED].concat()).output().to_owned()
}

#[test]
fn the_reply_goes_to_stdout_and_the_rest_to_stderr() {
    let ran = Scratch::new().run(&["Hi", "--max-tokens", "12"]);
    assert_eq!(ran.output().strip_suffix('\n').unwrap().chars().count(), 12);
    for phrase in ["running on cpu", "read 10 tokens", "wrote 12", "cut short by --max-tokens"] {
        assert!(ran.stderr.contains(phrase), "{}", ran.stderr);
    }
}

#[test]
fn a_reply_that_fills_the_context_says_so() {
    let ran = Scratch::new().run(&["Hi", "--context", "20"]);
    assert_eq!(ran.output().chars().count(), 10 + 1);
    assert!(ran.stderr.contains("the context is full"), "{}", ran.stderr);
}

#[test]
fn a_chat_prompt_is_the_raw_text_of_its_template() {
    let model = Scratch::new();
    let raw = reply(&model, &["--raw", "[system: Be brief][user: Hi]"]);
    assert_eq!(reply(&model, &["--system", "Be brief", "Hi"]), raw);
    assert_ne!(reply(&model, &["Hi"]), raw);
}

#[test]
fn a_piped_prompt_is_answered_like_an_argument() {
    let model = Scratch::new();
    for input in ["café", "\u{feff}café"] {
        let piped = Ran::new(volano("run", model.path(), &SEEDED), input.as_bytes());
        assert_eq!(piped.output(), reply(&model, &["café"]));
    }
}

#[test]
fn windows_line_ends_count_only_in_raw_text() {
    let model = Scratch::new();
    let tokenizer = String::from_utf8(model.read("tokenizer.json")).unwrap();
    model.write("tokenizer.json", tokenizer.replace('é', "\\r"));
    let read = |flag: &str, input: &[u8]| {
        let ran = Ran::new(volano("run", model.path(), &["--max-tokens=1", flag]), input);
        ran.stderr.split_once("[read ").unwrap().1.split(' ').next().unwrap().to_owned()
    };
    assert_eq!(read("--seed=1", b"a\r\nb"), read("--seed=1", b"a\nb"));
    assert_ne!(read("--raw", b"a\r\nb"), read("--raw", b"a\nb"));
}

#[test]
fn the_seed_is_random_and_the_one_shown_repeats_the_reply() {
    let model = Scratch::new();
    let [first, second] = [(); 2].map(|()| model.run(&["Hi", "--max-tokens", "40"]));
    assert_ne!(first.output(), second.output());
    let seed = first.stderr.split_once("seed ").unwrap().1.split_once(';').unwrap().0;
    assert_eq!(model.run(&["Hi", "--max-tokens", "40", "--seed", seed]).output(), first.output());
}

#[test]
fn sampling_defaults_come_from_the_model_and_flags_override_them() {
    let model = Scratch::new();
    let (sampled, greedy) = (reply(&model, &["Hi"]), reply(&model, &["Hi", "--temperature", "0"]));
    assert_ne!(sampled, greedy);
    for narrowest in ["--top-k=1", "--top-p=0", "--min-p=1"] {
        assert_eq!(reply(&model, &["Hi", narrowest]), greedy, "{narrowest}");
    }
    for penalty in ["--repetition-penalty=9", "--frequency-penalty=-9", "--presence-penalty=-9"] {
        assert_ne!(reply(&model, &["Hi", penalty]), sampled, "{penalty}");
    }
    model.write("generation_config.json", r#"{"do_sample": true, "top_k": 1}"#);
    assert_eq!(reply(&model, &["Hi"]), greedy);
    assert_eq!(reply(&model, &["Hi", "--top-k", "0"]), sampled);
}

#[test]
fn a_cut_off_that_a_greedy_model_would_ignore_gets_a_warning() {
    let model = Scratch::new();
    model.remove("generation_config.json");
    let warns = |flags: &[&str]| model.run(flags).stderr.contains("pass --temperature");
    assert!(warns(&["Hi", "--top-p=0.9"]));
    assert!(!warns(&["Hi", "--top-p=0.9", "--temperature=1"]) && !warns(&["Hi"]));
}

#[test]
fn biases_and_stop_strings_steer_the_reply() {
    let model = Scratch::new();
    // `A` and then `B`, since each is favoured until it has been used.
    let spell = ["Hi", "--logit-bias=33=90", "--logit-bias=34=50", "--presence-penalty=100"];
    assert!(reply(&model, &spell).starts_with("AB"));
    assert_eq!(reply(&model, &[&spell[..], &["--stop", "B"]].concat()), "A\n");
}

#[test]
fn drafts_show_in_the_statistics_and_never_in_the_reply() {
    let model = Scratch::new();
    let repeat = ["Hi", "--logit-bias=33=52", "--logit-bias=34=49", "--seed=1", "--speculate"];
    let [off, auto, ngram] =
        ["off", "auto", "ngram"].map(|source| model.run(&[&repeat[..], &[source]].concat()));
    assert!(!off.stderr.contains("drafts"), "{}", off.stderr);
    for ran in [auto, ngram] {
        assert_eq!(ran.output(), off.output());
        assert!(ran.stderr.contains("drafts accepted"), "{}", ran.stderr);
    }
}

#[test]
fn a_draft_model_changes_no_reply_and_must_have_the_same_tokens() {
    let (model, draft) = (Scratch::new(), Scratch::new());
    let flags = ["Hi", "--draft", draft.path().to_str().unwrap()];
    assert_eq!(reply(&model, &flags), reply(&model, &["Hi", "--speculate=off"]));
    model.run(&[&flags[..], &["--speculate=off"]].concat()).assert_refused(&["is set to off"]);
    let tokenizer = String::from_utf8(draft.read("tokenizer.json")).unwrap();
    draft.write("tokenizer.json", tokenizer.replace('é', "è"));
    model.run(&flags).assert_refused(&["token 95", "the same tokenizer"]);
}

#[test]
fn a_source_of_drafts_that_is_missing_is_refused() {
    let model = Scratch::new();
    model.run(&["Hi", "--speculate=draft"]).assert_refused(&["--draft"]);
    model.run(&["Hi", "--speculate=mtp"]).assert_refused(&["no multi-token-prediction head"]);
}

#[test]
fn a_closed_pipe_ends_the_run_quietly() {
    let model = Scratch::new();
    let (_, closed) = io::pipe().unwrap();
    let ran = Ran::from(volano("run", model.path(), &["Hi"]).stdout(closed).output().unwrap());
    assert_eq!((ran.code, ran.stderr.lines().count()), (Some(0), 1), "{}", ran.stderr);
}

#[test]
#[ignore = "needs a download"]
fn smollm2_knows_the_capital_of_france() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_volano"));
    command.args(["run", "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"]);
    let ran = Ran::new(command, b"");
    assert!(ran.output().contains("Paris"), "{}", ran.stdout);
    assert!(!ran.stderr.contains("cut short"), "{}", ran.stderr);
}

#[test]
fn reasoning_goes_to_stderr_and_can_be_switched_off() {
    let model = Scratch::new();
    let template =
        "{{ messages[0].content }}{% if enable_thinking is not false %}<think>{% endif %}";
    model.write("chat_template.jinja", template);
    let thinking = model.run(&[&["Hi"][..], &SEEDED].concat());
    let thought = reply(&model, &["--raw", "Hi<think>"]);
    assert_eq!(thinking.output(), "");
    assert!(thinking.stderr.contains(&format!("[reasoning]\n{thought}")), "{}", thinking.stderr);
    assert_eq!(reply(&model, &["Hi", "--reasoning", "off"]), reply(&model, &["--raw", "Hi"]));
}
