//! The rules that GGUF files name in `tokenizer.ggml.pre`, and do not hold.
//!
//! Each pattern is spelt as its family's `tokenizer.json` spells it, since the library recognises
//! those spellings and runs them without a regex engine.

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const O200K: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const DEEPSEEK3: &[&str] = &[
    r"\p{N}{1,3}",
    "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
];
const DEEPSEEK_CODER: &[&str] = &[
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u{4e00}-\u{9fa5}\u{800}-\u{4e00}\u{ac00}-\u{d7ff}]+",
    r"\p{N}",
];

/// How a byte-level vocabulary prepares text for merging.
#[derive(Default)]
pub(super) struct Splitting {
    /// Each cuts the pieces that the one before it left.
    pub patterns: &'static [&'static str],
    /// Whether text is first put in Unicode's composed form.
    pub composes: bool,
    /// Whether a word that is itself a token skips the merges.
    pub whole_words: bool,
    /// Whether raw text starts with BOS, if the file does not say.
    pub adds_bos: bool,
}

impl Splitting {
    pub fn named(name: &str) -> Option<Self> {
        let by = |patterns| Self { patterns, ..Self::default() };
        Some(match name {
            "default" => by(&[r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9][0-9][0-9]"]),
            "gpt-2" | "phi-2" | "olmo" | "mellum" | "gigachat" | "trillion" => by(&[GPT2]),
            "smollm" | "starcoder" | "refact" | "minerva-7b" => by(&[r"\p{N}", GPT2]),
            "llama-bpe" | "llama3" | "llama-v3" | "falcon3" => {
                Self { whole_words: true, adds_bos: true, ..by(&[LLAMA3]) }
            }
            "dbrx" | "smaug-bpe" => by(&[LLAMA3]),
            "qwen2" | "deepseek-r1-qwen" | "megrez" => Self { composes: true, ..by(&[QWEN2]) },
            "qwen35" => by(&[QWEN35]),
            "tekken" | "pixtral" => Self { whole_words: true, adds_bos: true, ..by(&[TEKKEN]) },
            "gpt-4o" | "llama4" => Self { whole_words: true, ..by(&[O200K]) },
            "deepseek-coder" => by(DEEPSEEK_CODER),
            "deepseek-v3" => by(DEEPSEEK3),
            _ => return None,
        })
    }
}
