//! A chat in the terminal.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use rustyline::{Behavior, Config, DefaultEditor, error::ReadlineError};
use volano::{Message, Model, Request};

use crate::{Failure, note, reply};

const KEYS: &str = "Ctrl-C stops a reply, /clear starts a new conversation, and Ctrl-D leaves.";

/// Answers line after line. `request` is given the conversation so far and the new line.
pub fn chat(model: &Model, request: impl Fn(&[Message], &str) -> Request) -> Result<(), Failure> {
    // The prompt stays on the terminal when the replies go to a file.
    let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).build();
    let mut editor = DefaultEditor::with_config(config)?;
    let interrupted = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(signal_hook::consts::SIGINT, interrupted.clone())
        .map_err(ReadlineError::from)?;
    note(KEYS);

    let mut history = Vec::new();
    loop {
        let line = match editor.readline("> ") {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => {
                note(KEYS);
                continue;
            }
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        interrupted.store(false, Ordering::Relaxed);
        match line.trim() {
            "" => {}
            "/clear" => history.clear(),
            _ => match reply::print(model, &request(&history, &line), &interrupted) {
                Ok(answer) if answer.content.is_empty() => {}
                Ok(answer) => history.extend([Message::user(line), answer]),
                Err(failure) if failure.is_prompt_too_long() && !history.is_empty() => {
                    note(format_args!("error: {failure}; /clear starts a new conversation"));
                }
                Err(failure) if failure.is_prompt_too_long() => failure.report(),
                Err(failure) => return Err(failure),
            },
        }
    }
}
