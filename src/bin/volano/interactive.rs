//! A chat in the terminal.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use rustyline::{Behavior, Config, DefaultEditor, error::ReadlineError};
use volano::{Message, Model, Request};

use crate::{Failure, attachments::Attachments, note, reply};

const KEYS: &str = "Ctrl-C stops a reply, /clear starts a new conversation, and Ctrl-D leaves.";

/// Answers line after line. `request` is given the conversation so far and the new message, and
/// `images` go with the first.
pub fn chat(
    model: &Model,
    mut images: Attachments,
    request: impl Fn(&[Message], Message) -> Request,
) -> Result<(), Failure> {
    // The prompt stays on the terminal when the replies go to a file.
    let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).build();
    let mut editor = DefaultEditor::with_config(config)?;
    let interrupted = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(signal_hook::consts::SIGINT, interrupted.clone())
        .map_err(ReadlineError::from)?;
    note(KEYS);
    if model.codec().check_vision().is_ok() {
        note("/image FILE adds an image to your next message.");
    }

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
        match line.trim().split_once(' ').unwrap_or((line.trim(), "")) {
            ("", _) => {}
            ("/clear", "") => (history, images) = Default::default(),
            ("/image", "") => note("error: name the file, as in /image photo.jpg"),
            // Terminals quote the name of a file that is dropped on them, or escape its spaces.
            ("/image", path) => {
                let path = path.trim_matches([' ', '\'', '"']).replace("\\ ", " ");
                match images.add(&path, model.codec()) {
                    Ok(()) => note("[the image goes with your next message]"),
                    Err(failure) => failure.report(),
                }
            }
            _ => {
                let message = std::mem::take(&mut images).message(&line);
                match reply::print(model, &request(&history, message.clone()), &interrupted) {
                    Ok(answer) if answer.content.is_empty() => {}
                    Ok(answer) => history.extend([message, answer]),
                    Err(failure) if failure.is_prompt_too_long() && !history.is_empty() => {
                        note(format_args!("error: {failure}; /clear starts a new conversation"));
                    }
                    Err(failure) if failure.is_prompt_too_long() || failure.is_about_an_image() => {
                        failure.report();
                    }
                    Err(failure) => return Err(failure),
                }
            }
        }
    }
}
