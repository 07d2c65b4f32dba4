//! How a model wants images prepared, and written into its prompt.

use volano_program::TokenId;

/// What a model's processor does with an image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImageFormat {
    /// The size that it is brought to.
    pub sizing: Sizing,
    /// How it is brought there, always with antialiasing.
    pub resampling: Resampling,
    /// What stands for it in the prompt.
    pub framing: Framing,
}

/// A rule for the size of an image, whose sides become whole tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sizing {
    /// Stretched to a square.
    Square {
        /// Pixels along its side.
        side: usize,
    },
    /// As near to its own size as the bounds allow.
    Within {
        /// The fewest pixels.
        least: usize,
        /// The most pixels.
        most: usize,
    },
    /// As large as fits, in its own proportions.
    Filling {
        /// The most tokens.
        tokens: usize,
    },
}

/// A filter for resizing, as Pillow defines it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "they are Pillow's names")]
pub enum Resampling {
    Bilinear,
    Bicubic,
}

/// The template writes `marker` for an image. Before the prompt is tokenized that becomes
/// `before`, a `placeholder` for each of the image's tokens, and `after`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the type's comment covers them")]
pub struct Framing {
    pub marker: String,
    pub before: String,
    pub placeholder: String,
    pub after: String,
    /// If set, what the model reads in place of the placeholder's id, where ids matter beside the
    /// image's vectors.
    pub read_as: Option<TokenId>,
}
