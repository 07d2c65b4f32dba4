//! Asks about images: `cargo run --release --example images MODEL FILE...`.

use volano::{Image, Message, Model, Request};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let name = arguments.next().ok_or("name a model that takes images, and then the files")?;
    let mut message = Message::user("Describe what you see.");
    for path in arguments {
        message = message.with_image(Image::open(path)?);
    }
    let model = Model::builder(name).sequences(1).load()?;
    let request = Request { max_tokens: Some(500), ..Request::chat([message]) };
    println!("{}", model.submit(&request)?.wait()?.0);
    Ok(())
}
