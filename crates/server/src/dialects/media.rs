//! The parts of a message that are not text.
//!
//! One that the model cannot be shown is refused in the message that is to be answered. Further
//! back it becomes a note, since a client keeps a refused message in its history, and sends it with
//! every later turn.

use std::{cell::Cell, collections::HashSet, ptr, time::Duration, time::Instant};

use serde_json::Value;
use volano_chat::{Codec, Image, ImageError, Role};

use super::content::role;
use crate::sources::{MAX_TOTAL_BYTES, MAX_TOTAL_PIXELS, SourceError, from_base64};
use crate::{ImageSources, Server, failure::Failure, field::Field};

pub const IMAGE: &str = "an image";

/// What a part is, if it is not text.
pub fn medium(part: &Field<'_>) -> Result<Option<&'static str>, Failure> {
    if part.as_text().is_some() {
        return Ok(None);
    }
    Ok(match part.kind()?.unwrap_or("text") {
        "image" | "image_url" | "input_image" => Some(IMAGE),
        "document" if matches!(part.get("source").kind()?, Some("text" | "content")) => None,
        "audio" | "audio_url" | "input_audio" | "video_url" | "document" | "file"
        | "input_file" => Some("a file or a recording"),
        _ => None,
    })
}

/// Gets the images of one request.
pub struct Media<'a> {
    codec: &'a Codec,
    sources: &'a ImageSources,
    /// The images of the message that is to be answered, by their addresses in the body.
    latest: HashSet<*const Value>,
    /// How many it has tried to get, and how long their bytes took to come.
    count: Cell<usize>,
    elapsed: Cell<Duration>,
    /// The bytes and the pixels of those that it has gone on to decode.
    totals: Cell<(usize, u64)>,
}

impl<'a> Media<'a> {
    pub fn new(messages: &Field<'_>, server: &'a Server) -> Result<Self, Failure> {
        let (codec, sources) = (server.chat()?.codec(), &server.settings().images);
        let (latest, count, elapsed, totals) = Default::default();
        let mut media = Self { codec, sources, latest, count, elapsed, totals };
        let instructs = |m: &Field<'_>| matches!(role(m), Ok(Role::System | Role::Developer));
        if let Some(last) = messages.items()?.filter(|m| !instructs(m)).last() {
            media.survey(&last)?;
        }
        Ok(media)
    }

    /// The image in `part`, or `None` if a note is to stand for it.
    pub fn image(&self, part: &Field<'_>) -> Result<Option<Image>, Failure> {
        match self.load(part) {
            Err(cause) if self.latest.contains(&ptr::from_ref(part.value()?)) => {
                Err(refusal(part, &cause))
            }
            loaded => Ok(loaded.ok()),
        }
    }

    fn load(&self, part: &Field<'_>) -> Result<Image, SourceError> {
        self.codec.check_vision()?;
        if self.count.get() == Image::MAX_COUNT {
            return Err(ImageError::TooMany.into());
        }
        let (given, source) = (part.get("image_url"), part.get("source"));
        let url = given.as_text().or_else(|| given.or(source.clone()).get("url").as_text());
        let start = Instant::now();
        let image = match (url, source.or(part.clone()).get("data").as_text()) {
            (Some(url), _) => self.sources.load(url, self.elapsed.get()),
            (None, Some(data)) => from_base64(data),
            (None, None) => Err(SourceError::Missing),
        };
        self.elapsed.update(|elapsed| elapsed + start.elapsed());
        self.count.update(|count| count + 1);
        let (image, (bytes, pixels)) = (image?, self.totals.get());
        let (bytes, pixels) = (bytes + image.bytes().len(), pixels + image.pixels()?);
        if bytes > MAX_TOTAL_BYTES || pixels > MAX_TOTAL_PIXELS {
            return Err(SourceError::TooMuch);
        }
        self.totals.set((bytes, pixels));
        self.codec.check_image(&image)?;
        Ok(image)
    }

    /// Notes the images in a message or a part, and refuses at once what needs no look at them.
    fn survey(&mut self, holder: &Field<'_>) -> Result<(), Failure> {
        let content = holder.get("content").or(holder.get("output"));
        let parts = Vec::from_iter(content.items().into_iter().flatten());
        // Results that the user's words follow belong to an earlier turn.
        let is_result = |part: &Field<'_>| part.get("type").as_text() == Some("tool_result");
        let answered = parts.iter().rposition(|part| !is_result(part)).unwrap_or(0);
        for (index, part) in parts.iter().enumerate() {
            match medium(part)? {
                Some(IMAGE) if self.latest.len() == Image::MAX_COUNT => {
                    return Err(refusal(part, &ImageError::TooMany.into()));
                }
                Some(IMAGE) => drop(self.latest.insert(part.value()?)),
                Some(other) => {
                    let problem =
                        format_args!("is {other}, but this server reads only text and images");
                    return Err(part.invalid(problem));
                }
                None if index >= answered => self.survey(part)?,
                None => {}
            }
        }
        Ok(())
    }
}

fn refusal(part: &Field<'_>, cause: &SourceError) -> Failure {
    part.invalid(format_args!("is an image, but {cause}"))
}
