//! How many tokens an image becomes. The arithmetic is that of transformers' processors, in the
//! same order, since a last bit can move a floor.

use volano_checkpoint::Sizing;
use volano_program::{Places, Tiling};

/// The rows and columns of tokens for an image of this height and width.
pub(super) fn grid(size: [usize; 2], sizing: Sizing, tiling: Tiling) -> [usize; 2] {
    let (side, most_tokens) = (tiling.token_side(), tiling.most_tokens);
    let (sides, token) = (size.map(|side| side as f64), side as f64);
    let pixels = sides[0] * sides[1];
    let [rows, columns] = match sizing {
        Sizing::Square { side: square } => [(square / side) as f64; 2],
        Sizing::Within { least, most } => {
            let most = most.min(most_tokens * side * side) as f64;
            let least = most.min(least as f64);
            let nearest = sides.map(|side| (side / token).round_ties_even());
            match nearest[0] * nearest[1] * token * token {
                area if area > most => sides.map(|s| (s / (pixels / most).sqrt() / token).floor()),
                area if area < least => sides.map(|s| (s * (least / pixels).sqrt() / token).ceil()),
                _ => nearest,
            }
        }
        Sizing::Filling { tokens } => {
            let factor = ((tokens.min(most_tokens) * side * side) as f64 / pixels).sqrt();
            sides.map(|side| (factor * side / token).floor())
        }
    }
    .map(|count| (count as usize).max(1));

    // Rounding up can pass the limit, above all for a sliver. Its longer side gives way.
    let most = match sizing {
        Sizing::Filling { tokens } => tokens.min(most_tokens),
        _ => most_tokens,
    };
    let longest = match tiling.places {
        Places::Axes { length } => length / tiling.merge,
        Places::Stretched { .. } => usize::MAX,
    };
    let fitted = |own: usize, other: usize| if own >= other { own.min(most / other) } else { own };
    let rows = fitted(rows, columns).min(longest).max(1);
    [rows, columns.min(most / rows).min(longest).max(1)]
}

#[cfg(test)]
mod tests {
    use super::*;

    const QWEN: Sizing = Sizing::Within { least: 1 << 16, most: 1 << 24 };
    const GEMMA: Sizing = Sizing::Filling { tokens: 280 };

    fn tiling(merge: usize, most_tokens: usize) -> Tiling {
        Tiling { patch: 16, merge, most_tokens, places: Places::Axes { length: 10_240 } }
    }

    #[test]
    fn sizes_are_those_of_transformers() {
        for (size, qwen, gemma) in [
            ([1, 1], [8, 8], [16, 16]),
            ([150, 1], [98, 1], [204, 1]),
            ([80, 112], [7, 10], [14, 19]),
            ([720, 1280], [22, 40], [12, 22]),
            ([1024, 1024], [32, 32], [16, 16]),
            ([1080, 1920], [34, 60], [12, 22]),
            ([2064, 2032], [64, 64], [16, 16]),
            ([4032, 3024], [73, 55], [19, 14]),
            ([6144, 8192], [55, 73], [14, 19]),
            ([40, 7900], [1, 247], [1, 235]),
        ] {
            assert_eq!(grid(size, QWEN, tiling(2, 4096)), qwen, "{size:?}");
            assert_eq!(grid(size, GEMMA, tiling(3, 280)), gemma, "{size:?}");
        }
    }

    #[test]
    fn no_image_passes_the_limit() {
        let sides = [1, 2, 31, 48, 100, 1000, 8000, 1 << 16];
        for size in sides.iter().flat_map(|&height| sides.map(|width| [height, width])) {
            for (sizing, most) in [(QWEN, 1), (QWEN, 63), (QWEN, 4096), (GEMMA, 5), (GEMMA, 280)] {
                let [rows, columns] = grid(size, sizing, tiling(2, most));
                assert!((1..=most).contains(&(rows * columns)), "{size:?} {sizing:?} {most}");
            }
        }
    }
}
