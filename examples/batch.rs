//! Answers several questions in one batch: `cargo run --release --example batch [MODEL]`.

use volano::{Error, Message, Model, Request};

const COUNTRIES: [&str; 4] = ["France", "Italy", "Japan", "Kenya"];

fn main() -> Result<(), Error> {
    let name = std::env::args().nth(1);
    let model =
        Model::builder(name.as_deref().unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct")).load()?;

    // Submitting does not wait, so all of them run together.
    let mut replies = Vec::new();
    for country in COUNTRIES {
        let question = Message::user(format!("What is the capital of {country}?"));
        replies.push(model.submit(&Request { max_tokens: Some(30), ..Request::chat([question]) })?);
    }
    for reply in replies {
        println!("{}", reply.wait()?.0);
    }
    Ok(())
}
