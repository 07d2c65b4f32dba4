//! The images in a prompt: what tells them apart, where they let it be cut, and what they do to
//! the coordinates of its tokens.

use std::{fmt, ops::Range, sync::Arc};

use volano_program::{Coordinates, Picture};

use crate::RequestError;
use crate::layout::{Layout, round_down};

/// Makes an image's picture, or says why it cannot. It is called on the tower's thread, and only
/// if no cache has what the request needs of the image.
pub type PictureSource = Arc<dyn Fn() -> Result<Picture, String> + Send + Sync>;

/// An image whose vectors stand in for a run of a prompt's tokens.
#[derive(Clone)]
pub struct Image {
    /// The position of the first.
    pub start: usize,
    /// Its rows and columns of tokens.
    pub grid: [usize; 2],
    /// A cryptographic hash. Images with the same one and the same grid are taken to be the same.
    pub digest: [u8; 32],
    /// Gives a picture of that many tokens.
    pub source: PictureSource,
}

/// What an image's vectors depend on.
pub(crate) type Identity = ([u8; 32], [usize; 2]);

/// An image, and the position at which it starts.
pub(crate) type Placement = (usize, Identity);

impl Image {
    /// How many tokens it stands for.
    pub fn tokens(&self) -> usize {
        self.grid[0].saturating_mul(self.grid[1])
    }

    /// The position after its last.
    pub fn end(&self) -> usize {
        self.start.saturating_add(self.tokens())
    }

    pub(crate) fn identity(&self) -> Identity {
        (self.digest, self.grid)
    }

    pub(crate) fn placement(&self) -> Placement {
        (self.start, self.identity())
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Image of {:?} tokens at {}", self.grid, self.start)
    }
}

/// Those of one prompt, in order.
pub(crate) struct Images {
    list: Vec<Image>,
    /// How far coordinates lag behind positions at the start of each, and after the last.
    lags: Vec<usize>,
    layout: Layout,
}

impl Images {
    /// Checks the images of a prompt of `length` tokens, none of which may have more than `most`.
    pub fn new(
        list: Vec<Image>,
        length: usize,
        most: usize,
        layout: Layout,
    ) -> Result<Self, RequestError> {
        let (mut free_from, mut lags) = (0, vec![0]);
        for (index, image) in list.iter().enumerate() {
            let tokens = image.tokens();
            if most == 0 {
                return Err(RequestError::NoTower);
            } else if tokens > most {
                return Err(RequestError::ImageTooLong { tokens, most });
            } else if tokens == 0 || image.start < free_from || image.end() >= length {
                return Err(RequestError::MisplacedImage(index));
            }
            free_from = image.end();
            let saved = if layout.has_axes { tokens - image.grid[0].max(image.grid[1]) } else { 0 };
            lags.push(lags[index] + saved);
        }
        Ok(Self { list, lags, layout })
    }

    /// Those that have a token in `positions`.
    pub fn within(&self, positions: Range<usize>) -> &[Image] {
        let rest = &self.list[self.ended_by(positions.start)..];
        &rest[..rest.partition_point(|image| image.start < positions.end)]
    }

    /// The last multiple of `step`, up to `position`, at which the prompt may be cut.
    pub fn cut_before(&self, mut position: usize, step: usize) -> usize {
        loop {
            position = round_down(position, step);
            let Some(image) = self.spoilt_by(position) else { return position };
            position = image.start;
        }
    }

    /// Where the shortest chunk from `start` ends, unless the prompt does first.
    pub fn cut_after(&self, start: usize, step: usize) -> usize {
        let mut position = start + 1;
        loop {
            position = position.next_multiple_of(step);
            let Some(image) = self.spoilt_by(position) else { return position };
            position = image.end();
        }
    }

    /// The most tokens that its images make one chunk take.
    pub fn longest_chunk(&self) -> usize {
        let step = self.layout.alignment;
        let (mut end, mut longest) = (0, 0);
        for image in &self.list {
            while end < image.end() && self.layout.keeps_images_whole {
                let start = end.max(round_down(image.start, step));
                end = self.cut_after(start, step);
                longest = longest.max(end - start);
            }
        }
        longest
    }

    /// The start of the first image that only one of the two prompts has in that place.
    pub fn parting_from(&self, other: &Self) -> usize {
        let pairs = self.list.iter().zip(&other.list);
        let shared = pairs.take_while(|(own, other)| own.placement() == other.placement()).count();
        let next = [self, other].into_iter().filter_map(|images| images.list.get(shared));
        next.map(|image| image.start).min().unwrap_or(usize::MAX)
    }

    /// Those of a row over `positions`.
    pub fn coordinates(&self, positions: Range<usize>) -> Coordinates {
        let last = self.within(positions.clone()).last().filter(|_| self.layout.has_axes);
        let listed = positions.start..last.map_or(0, Image::end).min(positions.end);
        let lag = self.lags[self.ended_by(positions.end)] as u32;
        Coordinates { listed: listed.map(|position| self.locate(position)).collect(), lag }
    }

    fn locate(&self, position: usize) -> [u32; 3] {
        let index = self.ended_by(position);
        let place = match self.list.get(index).filter(|image| image.start <= position) {
            Some(&Image { start, grid: [_, columns], .. }) => {
                let token = position - start;
                [start, start + token / columns, start + token % columns]
            }
            None => [position; 3],
        };
        place.map(|coordinate| (coordinate - self.lags[index]) as u32)
    }

    /// The image that must stay whole, and that a cut at `position` would split.
    fn spoilt_by(&self, position: usize) -> Option<&Image> {
        self.within(position..position).first().filter(|_| self.layout.keeps_images_whole)
    }

    fn ended_by(&self, position: usize) -> usize {
        self.list.partition_point(|image| image.end() <= position)
    }
}
