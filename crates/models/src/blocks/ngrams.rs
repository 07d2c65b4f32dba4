//! The hashed embedding of the latest few tokens, and how it enters the residual streams.

use serde_json::Value;
use volano_checkpoint::{Config, Field, view};
use volano_program::{Infuse, Matrix, NgramHead, Ngrams, Op, TokenId};

use crate::{ModelError, Result, decoder::Decoder, settings::size_up_to};

/// More heads for each length of n-gram than this is a damaged config.
const MAX_HEADS: usize = 64;

impl Decoder<'_> {
    /// `ordinal` counts the earlier layers that have such an embedding.
    pub fn ngrams(&mut self, layer: usize, ordinal: usize, config: &Config) -> Result<()> {
        let name = |part: &str| format!("layers.{layer}.ple.{part}");
        let (width, all) = (self.settings.width, self.graph.width(self.residual));
        let embedded = config.positive("ple_embed_dim")?.unwrap_or(width);
        let op = self.lookup(&name("ple_embedding"), ordinal, embedded, config)?;
        let (rows, dilation) = (op.output, op.multipliers.len());
        self.graph.push(Op::Ngrams(op));

        let modules = &mut self.modules;
        let keys = modules.linear(&name("key_proj"), &[all, embedded], false)?;
        let value = modules.linear(&name("value_proj"), &[width, embedded], false)?;
        let taps = config.size("ple_conv_kernel_size")?;
        let op = Infuse {
            input: self.graph.project(rows, vec![keys, value], "projected")?,
            key_norm: modules.norm(&name("norm_key"), all)?,
            stream_norm: modules.norm(&name("norm_query"), all)?,
            share_norm: modules.norm(&name("norm_conv"), all)?,
            convolution: modules.convolution(&name("conv1d"), all, taps)?,
            dilation,
            output: self.residual,
        };
        self.graph.push(Op::Infuse(op));
        Ok(())
    }

    fn lookup(
        &mut self,
        module: &str,
        ordinal: usize,
        width: usize,
        config: &Config,
    ) -> Result<Ngrams> {
        let longest = size_up_to(config, "ngram_size", Ngrams::LONGEST)?;
        let each = size_up_to(config, "heads_per_ngram", MAX_HEADS)?;
        let count = (longest - 1) * each;
        if !width.is_multiple_of(count) {
            let expected = format!("a multiple of the n-grams' {count} heads");
            return Err(config.invalid("ple_embed_dim", expected).into());
        }

        // What a checkpoint stores wins over what its config implies, as in transformers.
        let mut stored = |key: &str, length| match config.get::<Vec<i64>>(key)? {
            Some(list) if list.len() == length => Ok(Some(list)),
            Some(_) => Err(config.invalid(key, format!("a list of {length} items")).into()),
            None => self.modules.integers(&format!("{module}.{key}"), length),
        };
        let seed = config.get("seed")?.unwrap_or(1234_i64).cast_unsigned();
        let vocabulary = self.settings.vocabulary;
        let multipliers = stored("layer_multipliers", longest)?
            .unwrap_or_else(|| multipliers(seed, ordinal, vocabulary).take(longest).collect());
        let least = config.size("ngram_vocab_size_base")?;
        let sizes = stored("ngram_heads_vocab_sizes", count)?.unwrap_or_else(|| {
            primes_from(least as i64).skip(ordinal * count).take(count).collect()
        });
        let starts = stored("ngram_heads_offsets", count)?.unwrap_or_else(|| {
            let before = |head| sizes[..head].iter().copied().fold(0, i64::saturating_add);
            (0..count).map(before).collect()
        });
        // A negative number becomes one that no table fits.
        let head = |head: usize| NgramHead {
            tokens: 2 + head / each,
            start: starts[head] as usize,
            rows: sizes[head] as usize,
        };
        let heads: Vec<_> = (0..count).map(head).collect();

        let used = heads.iter().map(|head| head.rows).fold(0, usize::saturating_add);
        let multiple = config.size("make_ngram_vocab_size_divisible_by")?;
        let shape = [used.div_ceil(multiple).saturating_mul(multiple), width / count];
        let table = self.table(&format!("{module}.ngram_embedding"), shape, config)?;
        let output = self.graph.value("n-grams", width);
        Ok(Ngrams { table, multipliers, heads, boundary: boundary(config)?, output })
    }

    /// The table, whole or in shards. Files may pad it to other `rows`, and cut it anywhere.
    fn table(
        &mut self,
        module: &str,
        [rows, columns]: [usize; 2],
        config: &Config,
    ) -> Result<Matrix> {
        let stems = [format!("{module}.shard_"), format!("{module}.shards.")];
        let stem = stems.into_iter().find(|stem| self.modules.has(&format!("{stem}0")));
        let mut part = |module: &str| -> Result<Matrix> {
            let stored = self.modules.shape(&format!("{module}.weight")).and_then(<[_]>::first);
            let shape = [stored.copied().unwrap_or(rows), columns];
            Ok(self.modules.linear(module, &shape, false)?.in_order()?.matrix)
        };
        let Some(stem) = stem else { return part(module) };
        let shards = (0..config.size("split_ngram_parts")?).map(|i| part(&format!("{stem}{i}")));
        view::concatenate(&shards.collect::<Result<Vec<_>>>()?)
            .ok_or_else(|| ModelError::MixedShards(module.to_owned()))
    }
}

/// The first end token, after which n-grams start afresh.
fn boundary(config: &Config) -> Result<TokenId> {
    let ids = config.raw("eos_token_id");
    let first = ids.and_then(Value::as_array).map_or(ids, |ids| ids.first());
    let id = first.and_then(usize::parse).and_then(|id| id.try_into().ok());
    Ok(id.ok_or_else(|| config.invalid("eos_token_id", "a token id or a list of them"))?)
}

/// Odd numbers from SplitMix64, small enough that no product with a token id overflows.
fn multipliers(seed: u64, ordinal: usize, vocabulary: usize) -> impl Iterator<Item = i64> {
    let bound = (i64::MAX.cast_unsigned() / vocabulary as u64 / 2).max(1);
    let seed = seed.wrapping_add(10_007 * ordinal as u64);
    (2_u64..).map(move |step| {
        let x = seed.wrapping_add(step.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (2 * ((x ^ (x >> 31)) % bound) + 1).cast_signed()
    })
}

fn primes_from(least: i64) -> impl Iterator<Item = i64> {
    (least.max(2)..).filter(|number| (2..=number.isqrt()).all(|divisor| number % divisor != 0))
}
