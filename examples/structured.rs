//! Holds a reply to a JSON Schema: `cargo run --release --example structured [MODEL]`.

use serde_json::{Value, json};
use volano::{FinishReason, Message, Model, Request, ResponseFormat};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let name = std::env::args().nth(1);
    let model =
        Model::builder(name.as_deref().unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct")).load()?;

    let schema = json!({
        "type": "object",
        "properties": {
            "name": { "type": "string", "maxLength": 40 },
            "age": { "type": "integer", "minimum": 0, "maximum": 150 },
        },
        "required": ["name", "age"],
        "additionalProperties": false,
    });
    let request = Request {
        format: ResponseFormat::JsonSchema { schema, strict: true },
        ..Request::chat([Message::user("Ada is 36 years old. Give her name and age as JSON.")])
    };
    let (text, finish) = model.submit(&request)?.wait()?;
    // Only a reply that was not cut short is sure to parse.
    if finish.reason != FinishReason::EndOfTurn {
        return Err(format!("the reply ended with {:?}", finish.reason).into());
    }
    let person: Value = serde_json::from_str(&text)?;
    println!("{} is {}", person["name"], person["age"]);
    Ok(())
}
