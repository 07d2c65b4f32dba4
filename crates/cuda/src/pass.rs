//! One run of ops over tokens of one kind.

use volano_program::Kind;

/// The sizes of the blocks in which operands hold tokens. Each has its own projection kernel.
pub(crate) const TOKEN_BLOCKS: [usize; 5] = [8, 16, 32, 64, 128];
pub(crate) const LARGEST_BLOCK: usize = TOKEN_BLOCKS[TOKEN_BLOCKS.len() - 1];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Pass {
    pub kind: Kind,
    pub tokens: usize,
    /// One of [`TOKEN_BLOCKS`].
    pub block: usize,
    /// Where its places start in the step.
    pub first_place: usize,
    /// Where the step's rows start, in bytes, and how many there are. Prompt passes use them.
    pub rows_at: usize,
    pub rows: usize,
    /// Whether each token is of a different sequence.
    pub is_disjoint: bool,
    /// No context is longer than this. It is rounded up, so that few graphs serve all lengths.
    pub reach: usize,
}

impl Pass {
    /// Larger passes of generated tokens are padded, so that few graphs serve all sizes.
    pub fn padded(tokens: usize) -> usize {
        if tokens <= 8 { tokens } else { tokens.next_multiple_of(8) }
    }

    /// Just past a full block, a step costs more than its few more `rows` bring, so those wait.
    /// A second block costs the most, unless experts take most of the time.
    pub fn worthwhile(rows: usize, is_sparse: bool) -> usize {
        let full = TOKEN_BLOCKS.into_iter().rfind(|&block| block <= rows).unwrap_or(rows);
        let eighths = if full == LARGEST_BLOCK && !is_sparse { 3 } else { 1 };
        if 8 * (rows - full) < eighths * full { full } else { rows }
    }

    /// Rounds a context's length up to one of four in each octave.
    pub fn rounded_reach(positions: usize) -> usize {
        positions.next_multiple_of((positions.next_power_of_two() / 8).max(128))
    }

    pub fn new(kind: Kind, tokens: usize) -> Self {
        let tokens = if kind == Kind::Generated { Self::padded(tokens) } else { tokens };
        Self {
            kind,
            tokens,
            block: token_block(tokens),
            first_place: 0,
            rows_at: 0,
            rows: 0,
            is_disjoint: true,
            reach: 0,
        }
    }
}

/// The smallest block that holds `tokens`, or else the largest.
pub(crate) fn token_block(tokens: usize) -> usize {
    TOKEN_BLOCKS.into_iter().find(|&block| block >= tokens).unwrap_or(LARGEST_BLOCK)
}
