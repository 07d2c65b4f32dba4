//! Carries images through a template as marks in the text, so that they stay in their places
//! however a history is fitted. A mark is a random number, which no message can spell, and an index.

use std::iter::repeat_with;

use serde_json::{Value, json};

use crate::{Conversation, Image, TemplateError};

const INDEX_DIGITS: usize = 6;

/// A prompt, in which all that came from its conversation is guarded.
pub(crate) struct Rendered {
    pub text: String,
    /// Those that are spelt in it, in order, each with its place among the conversation's.
    pub images: Vec<(usize, Image)>,
}

pub(super) struct Marks<'a> {
    secret: String,
    images: Vec<Image>,
    /// What the model's template writes for an image.
    pub spelling: &'a str,
}

impl<'a> Marks<'a> {
    /// Replaces the images of `conversation` with marks.
    pub fn write(conversation: &mut Conversation, spelling: &'a str) -> Self {
        let secret = repeat_with(|| fastrand::digit(10)).take(20).collect();
        let mut marks = Self { secret, images: Vec::new(), spelling };
        for message in conversation.messages.iter_mut().filter(|m| !m.images.is_empty()) {
            let (text, mut copied) = (std::mem::take(&mut message.content), 0);
            for (offset, image) in message.images.drain(..) {
                let offset = text.floor_char_boundary(offset).max(copied);
                message.content.extend([&text[copied..offset], &marks.mark(marks.images.len())]);
                marks.images.push(image);
                copied = offset;
            }
            message.content.push_str(&text[copied..]);
        }
        marks
    }

    /// Turns a message's `content` into a list of parts if it has marks, and notes their indices.
    pub fn make_parts(&self, content: &mut Value, indices: &mut Vec<usize>) {
        let Some(text) = content.as_str().filter(|text| text.contains(&self.secret)) else {
            return;
        };
        let mut parts = Vec::new();
        for (index, text) in self.split(text) {
            indices.extend(index);
            parts.extend(index.map(|_| json!({ "type": "image" })));
            parts.extend((!text.is_empty()).then(|| json!({ "type": "text", "text": text })));
        }
        *content = parts.into();
    }

    /// Puts marks back where a template has spelt the parts with these `indices`.
    pub fn restore(&self, prompt: String, indices: &[usize]) -> Result<String, TemplateError> {
        if self.images.is_empty() {
            return Ok(prompt);
        }
        let pieces: Vec<_> = prompt.split(self.spelling).collect();
        if pieces.len() != indices.len() + 1 {
            return Err(TemplateError::Render("it does not show each image once".to_owned()));
        }
        let marks = indices.iter().map(|&index| self.mark(index)).chain([String::new()]);
        Ok(pieces.into_iter().zip(marks).map(|(piece, mark)| [piece, &mark].concat()).collect())
    }

    /// Spells out each mark in `prompt`.
    pub fn resolve(&self, prompt: &str) -> Rendered {
        let mut rendered = Rendered { text: String::new(), images: Vec::new() };
        for (index, text) in self.split(prompt) {
            rendered.images.extend(index.map(|index| (index, self.images[index].clone())));
            rendered.text.extend(index.map(|_| self.spelling).into_iter().chain([text]));
        }
        rendered
    }

    fn mark(&self, index: usize) -> String {
        format!("{}{index:0INDEX_DIGITS$}", self.secret)
    }

    /// The stretches of `text` between marks, each with the index in the mark before it.
    fn split<'t>(&self, text: &'t str) -> impl Iterator<Item = (Option<usize>, &'t str)> {
        text.split(self.secret.as_str()).enumerate().map(|(count, piece)| {
            let marked = piece.split_at_checked(INDEX_DIGITS).filter(|_| count > 0);
            let marked = marked.and_then(|(digits, rest)| Some((digits.parse().ok()?, rest)));
            let marked = marked.filter(|&(index, _)| index < self.images.len());
            marked.map_or((None, piece), |(index, rest)| (Some(index), rest))
        })
    }
}
