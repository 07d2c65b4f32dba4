//! Images: from a file's bytes to a picture for the tower, and to a run of tokens in the prompt.

mod decoding;
mod sizing;
mod vision;

use std::{
    fmt,
    fs::File,
    io::Read,
    path::Path,
    sync::{Arc, OnceLock},
};

use ring::digest::{SHA256, digest};

use crate::ImageError;
pub(crate) use vision::{Shown, Vision};

type Digest = [u8; 32];

/// A PNG, JPEG, WebP or GIF file, which is checked when a request has it. Clones share its bytes.
#[derive(Clone)]
pub struct Image(Arc<Contents>);

struct Contents {
    bytes: Vec<u8>,
    digest: OnceLock<Digest>,
}

impl Image {
    /// The largest file.
    pub const MAX_BYTES: usize = 64 << 20;
    /// The most pixels.
    pub const MAX_PIXELS: u64 = 1 << 26;
    /// The most pixels along either side.
    pub const MAX_SIDE: u32 = 1 << 16;
    /// The most images in a conversation.
    pub const MAX_COUNT: usize = 256;

    /// The image in these bytes of a file. Its format is found from them.
    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        Self(Arc::new(Contents { bytes: bytes.into(), digest: OnceLock::new() }))
    }

    /// Reads a file.
    ///
    /// # Errors
    /// If it cannot be read, or is larger than [`Self::MAX_BYTES`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self, ImageError> {
        let file = File::open(path)?;
        if file.metadata()?.len() > Self::MAX_BYTES as u64 {
            return Err(ImageError::TooManyBytes);
        }
        Self::read(file)
    }

    /// Reads `source` to its end.
    ///
    /// # Errors
    /// If that fails, or as soon as it has given more than [`Self::MAX_BYTES`].
    pub fn read(source: impl Read) -> Result<Self, ImageError> {
        let mut bytes = Vec::new();
        match source.take(Self::MAX_BYTES as u64 + 1).read_to_end(&mut bytes)? {
            ..=Self::MAX_BYTES => Ok(Self::new(bytes)),
            _ => Err(ImageError::TooManyBytes),
        }
    }

    /// The bytes of its file.
    pub fn bytes(&self) -> &[u8] {
        &self.0.bytes
    }

    /// How many pixels it has. Only its header is read.
    ///
    /// # Errors
    /// If that is damaged, of an unknown format or past a limit.
    pub fn pixels(&self) -> Result<u64, ImageError> {
        Ok(decoding::Header::read(self)?.pixels())
    }

    fn digest(&self) -> Digest {
        let hash = || digest(&SHA256, self.bytes()).as_ref().try_into().expect("it has 256 bits");
        *self.0.digest.get_or_init(hash)
    }
}

impl PartialEq for Image {
    fn eq(&self, other: &Self) -> bool {
        self.bytes() == other.bytes()
    }
}

impl Eq for Image {}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Image of {} bytes", self.bytes().len())
    }
}
