//! The image files that go with a message.

use std::path::{Path, PathBuf};

use volano::{Codec, Image, ImageError, Message};

use crate::Failure;

#[derive(Default)]
pub struct Attachments(Vec<(PathBuf, Image)>);

impl Attachments {
    pub fn open(paths: &[PathBuf]) -> Result<Self, Failure> {
        if let Some(path) = paths.get(Image::MAX_COUNT) {
            return Err(refusal(path, ImageError::TooMany));
        }
        let open = |path: &PathBuf| match Image::open(path) {
            Ok(image) => Ok((path.clone(), image)),
            Err(cause) => Err(refusal(path, cause)),
        };
        paths.iter().map(open).collect::<Result<_, _>>().map(Self)
    }

    pub fn check(&self, codec: &Codec) -> Result<(), Failure> {
        let mut images = self.0.iter();
        images.try_for_each(|(path, image)| codec.check_image(image).map_err(|e| refusal(path, e)))
    }

    /// Adds a file, if the model can be shown it.
    pub fn add(&mut self, path: &str, codec: &Codec) -> Result<(), Failure> {
        let more = Self::open(&[path.into()])?;
        more.check(codec).map(|()| self.0.extend(more.0))
    }

    /// What the user says with them.
    pub fn message(&self, text: &str) -> Message {
        self.0.iter().map(|(_, image)| image.clone()).fold(Message::user(text), Message::with_image)
    }
}

fn refusal(path: &Path, cause: ImageError) -> Failure {
    Failure::Image { path: path.to_owned(), cause }
}
