//! Where a device gets the drafts of an [`Input::Drafted`](crate::Input::Drafted) row.

use crate::{Program, Sequence, TokenId};

/// A source of drafts. It decides how many are accepted, and never what the reply is.
#[derive(Clone, Debug)]
pub enum Drafter {
    /// The sequence's own earlier tokens, as [`History::guess`] defines.
    Lookup,
    /// A smaller model with the same token ids. It reads all that the model reads, into pages of
    /// its own that go by the same ids, and draws with the sequence's temperature and noise.
    Model(Box<Program>),
    /// Likewise, but in place of its first op's output it gets, for the position before each
    /// token, the model's [`Program::hidden_state`]. Where that is yet to be computed it gets its
    /// own, and before a slot's first row, zeros. Both are as wide as that output.
    Head(Box<Program>),
}

impl Drafter {
    /// What the device runs for it.
    pub fn program(&self) -> Option<&Program> {
        match self {
            Self::Lookup => None,
            Self::Model(program) | Self::Head(program) => Some(program),
        }
    }
}

/// A sequence's prompt and reply, in which drafts are looked up.
#[derive(Clone, Debug)]
pub struct History(Vec<TokenId>);

impl History {
    /// How many of the latest tokens are searched.
    pub const REACH: usize = 1 << 16;
    /// Matches of this many tokens are as good as longer ones.
    pub const LONGEST_MATCH: usize = 16;

    /// The tokens that a sequence starts with.
    pub fn of(sequence: &Sequence) -> Self {
        Self([&sequence.prompt[..], &sequence.reply].concat())
    }

    /// Appends a sampled token.
    pub fn push(&mut self, token: TokenId) {
        self.0.push(token);
    }

    /// What followed the longest earlier match of its end, and the latest among equals. Where
    /// that runs into the present, it repeats. Without a match it is the last token.
    pub fn guess(&self) -> impl Iterator<Item = TokenId> {
        let tokens = &self.0[self.0.len().saturating_sub(Self::REACH)..];
        let (&last, earlier) = tokens.split_last().unwrap_or((&0, &[]));
        let (mut longest, mut start) = (0, earlier.len());
        for (index, _) in earlier.iter().enumerate().rev().filter(|(_, token)| **token == last) {
            let pairs = earlier[..=index].iter().rev().zip(tokens.iter().rev());
            let length = pairs.take(Self::LONGEST_MATCH).take_while(|(a, b)| a == b).count();
            if length > longest {
                (longest, start) = (length, index + 1);
            }
            if longest == Self::LONGEST_MATCH {
                break;
            }
        }
        earlier[start..].iter().copied().chain([last]).cycle()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guess(tokens: &[TokenId]) -> Vec<TokenId> {
        History(tokens.to_vec()).guess().take(3).collect()
    }

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        assert_eq!(guess(&[1, 2, 3, 4, 5, 2, 6, 7, 1, 2]), [3, 4, 5]);
        assert_eq!(guess(&[1, 2, 3, 4, 5, 2, 6, 7, 8, 2]), [6, 7, 8]);
    }

    #[test]
    fn a_guess_that_reaches_the_present_repeats() {
        assert_eq!(guess(&[9, 1, 2, 1]), [2, 1, 2]);
        assert_eq!(guess(&[1, 2, 3]), [3, 3, 3]);
    }

    #[test]
    fn tokens_out_of_reach_are_not_found() {
        let after = |gap| guess(&[&[1, 2], &vec![0; gap][..], &[1]].concat())[0];
        assert_eq!([after(History::REACH - 3), after(History::REACH - 2)], [2, 1]);
    }
}
