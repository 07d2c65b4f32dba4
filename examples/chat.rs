//! Streams a model's answer to one question: `cargo run --release --example chat [MODEL]`.

use std::io::{self, Write};

use volano::{Event, Message, Model, Request};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let name = std::env::args().nth(1);
    let name = name.as_deref().unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct");
    let model = Model::builder(name).load()?;
    eprintln!("running on {}", model.device());

    let mut request = Request::chat([Message::user("Why is the sky blue?")]);
    request.sampling.temperature = Some(0.3);
    request.max_tokens = Some(200);

    for event in model.submit(&request)? {
        match event? {
            Event::Text(text) => {
                print!("{text}");
                io::stdout().flush()?;
            }
            Event::Finished(finish) => println!("\n[{:?}]", finish.reason),
            _ => {}
        }
    }
    Ok(())
}
