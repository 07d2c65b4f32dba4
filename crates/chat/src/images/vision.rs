//! What one model makes of images.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use volano_checkpoint::{Framing, ImageFormat, Sizing};
use volano_program::{Picture, Tiling, TokenId};

use super::{Digest, decoding::Header, sizing};
use crate::template::Rendered;
use crate::{Image, ImageError, RequestError, Tokenizer};

/// The bytes of files that requests may hold, running and waiting, before more are refused.
const HELD_BYTES: usize = 2 << 30;
/// How many images it remembers having decoded, and of how many it keeps the picture.
const VERDICTS: usize = 1 << 16;
const PICTURES: usize = 8;
/// Images of more pixels are decoded one at a time: a file of 46 bytes can take half a gigabyte.
const LARGE_PIXELS: u64 = 1 << 24;

pub(crate) struct Vision {
    format: ImageFormat,
    tiling: Tiling,
    /// What the template writes for an image. The marker is part of it.
    pub spelling: String,
    placeholder: TokenId,
    decoded: Mutex<Decoded>,
    held_bytes: AtomicUsize,
    large_turn: Mutex<()>,
}

#[derive(Default)]
struct Decoded {
    verdicts: HashMap<Digest, Result<(), ImageError>>,
    /// The latest, which the tower is likely to ask for soon.
    pictures: VecDeque<(Digest, Picture)>,
}

/// An image in its place among a prompt's tokens.
pub(crate) struct Shown {
    image: Image,
    /// Its place among the conversation's.
    index: usize,
    start: usize,
    grid: [usize; 2],
}

impl Vision {
    pub fn new(
        format: ImageFormat,
        tiling: Tiling,
        spelling: &str,
        tokenizer: &Tokenizer,
    ) -> Result<Self, ImageError> {
        let Framing { marker, placeholder, read_as, .. } = &format.framing;
        let unusable = |cause: String| Err(ImageError::Unavailable(cause));
        // Only a control token is kept out of the text of messages.
        let is_control = tokenizer.id(marker).is_some_and(|id| tokenizer.control(id).is_some());
        if !is_control || spelling.matches(marker).count() != 1 {
            return unusable(format!("its chat template writes no {marker} token for an image"));
        }
        let Some(placeholder) = tokenizer.id(placeholder).or(*read_as) else {
            return unusable(format!("its tokenizer has no {placeholder} token"));
        };
        if let Sizing::Square { side } = format.sizing
            && let tokens = (side / tiling.token_side()).pow(2)
            && tokens > tiling.most_tokens
        {
            return unusable(format!("each takes {tokens} tokens; raise --image-tokens"));
        }
        let (spelling, (decoded, held_bytes, large_turn)) =
            (spelling.to_owned(), Default::default());
        Ok(Self { format, tiling, spelling, placeholder, decoded, held_bytes, large_turn })
    }

    pub fn picture(&self, image: &Image) -> Result<Picture, ImageError> {
        let header = Header::read(image)?;
        let size = self.grid(&header).map(|tokens| tokens * self.tiling.token_side());
        let _turn = (header.pixels() > LARGE_PIXELS).then(|| self.large_turn.lock());
        header.picture(size, self.format.resampling)
    }

    /// Decodes an image to see that it can be, unless that is known.
    pub fn check(&self, image: &Image) -> Result<(), ImageError> {
        // What is past a limit is not even hashed.
        Header::read(image)?;
        let digest = image.digest();
        if let Some(verdict) = self.decoded().verdicts.get(&digest) {
            return verdict.clone();
        }
        let picture = self.picture(image);
        let Decoded { verdicts, pictures } = &mut *self.decoded();
        let verdict = picture.map(|picture| pictures.push_front((digest, picture)));
        pictures.truncate(PICTURES);
        if verdicts.len() == VERDICTS {
            verdicts.clear();
        }
        verdicts.insert(digest, verdict.clone());
        verdict
    }

    /// The tokens of a prompt, and its images, of which only the headers are read. Placeholders
    /// never pass through the tokenizer, so no text can become one.
    pub fn encode(
        &self,
        prompt: &Rendered,
        tokenizer: &Tokenizer,
    ) -> Result<(Vec<TokenId>, Vec<Shown>), RequestError> {
        let Framing { marker, before, after, .. } = &self.format.framing;
        let (mut tokens, mut shown) = (Vec::new(), Vec::new());
        let (mut rest, mut opening) = (prompt.text.as_str(), "");
        for &(index, ref image) in &prompt.images {
            let refuse = |cause| RequestError::Image { index, cause };
            let grid = self.grid(&Header::read(image).map_err(refuse)?);
            let text;
            (text, rest) = rest.split_once(marker).expect("each image's spelling has the marker");
            tokens.extend(tokenizer.encode_guarded(&[opening, text, before].concat())?);
            shown.push(Shown { image: image.clone(), index, start: tokens.len(), grid });
            tokens.resize(tokens.len() + grid[0] * grid[1], self.placeholder);
            opening = after;
        }
        tokens.extend(tokenizer.encode_guarded(&[opening, rest].concat())?);
        Ok((tokens, shown))
    }

    /// Checks the images of `prompt`, and hands them over in the engine's terms.
    pub fn hand_over(
        self: &Arc<Self>,
        shown: Vec<Shown>,
        prompt: &mut [TokenId],
    ) -> Result<Vec<volano_engine::Image>, RequestError> {
        if self.held_bytes.load(Relaxed) > HELD_BYTES {
            return Err(RequestError::ImageBacklog);
        }
        let hand_over = |Shown { image, index, start, grid }| {
            self.check(&image).map_err(|cause| RequestError::Image { index, cause })?;
            let read_as = self.format.framing.read_as.unwrap_or(self.placeholder);
            prompt[start..][..grid[0] * grid[1]].fill(read_as);
            let (digest, held) = (image.digest(), Held::new(image, self.clone()));
            let source = Arc::new(move || held.picture().map_err(|cause| cause.to_string()));
            Ok(volano_engine::Image { start, grid, digest, source })
        };
        shown.into_iter().map(hand_over).collect()
    }

    fn grid(&self, header: &Header<'_>) -> [usize; 2] {
        sizing::grid(header.size(), self.format.sizing, self.tiling)
    }

    fn decoded(&self) -> MutexGuard<'_, Decoded> {
        self.decoded.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A file that the engine may come to need, counted for as long as it does.
struct Held {
    image: Image,
    vision: Arc<Vision>,
}

impl Held {
    fn new(image: Image, vision: Arc<Vision>) -> Self {
        vision.held_bytes.fetch_add(image.bytes().len(), Relaxed);
        Self { image, vision }
    }

    fn picture(&self) -> Result<Picture, ImageError> {
        let mut decoded = self.vision.decoded();
        let place = decoded.pictures.iter().position(|(digest, _)| *digest == self.image.digest());
        let kept = place.and_then(|place| decoded.pictures.remove(place));
        drop(decoded);
        kept.map_or_else(|| self.vision.picture(&self.image), |(_, picture)| Ok(picture))
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.vision.held_bytes.fetch_sub(self.image.bytes().len(), Relaxed);
    }
}
