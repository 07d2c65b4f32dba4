//! The shapes of well-known models, in the encodings of their commonest downloads.

use volano_program::{Activation, Encoding, Grouped};

use super::{Decoder, DeltaShape, ExpertShape, StreamShape};
use crate::seeded::{BF16, FP4, INT8, TWO_LEVEL4, TWO_LEVEL6};

impl Decoder {
    /// Llama-3.1-8B, which has 32 layers, as Q4_K_M.
    pub fn llama_3_1_8b(layers: usize) -> Self {
        Self {
            width: 4096,
            heads: 32,
            kv_heads: 8,
            head_width: 128,
            feed_forward: 14_336,
            vocabulary: 128_256,
            ..Self::q4_k_m(layers)
        }
    }

    /// Llama-3.2-1B, which has 16 layers, as BF16.
    pub fn llama_3_2_1b(layers: usize) -> Self {
        Self {
            layers,
            width: 2048,
            heads: 32,
            kv_heads: 8,
            head_width: 64,
            feed_forward: 8192,
            vocabulary: 128_256,
            encoding: BF16,
            tied: true,
            ..Self::default()
        }
    }

    /// Qwen3-0.6B, which has 28 layers, as Q8_0.
    pub fn qwen3_0_6b(layers: usize) -> Self {
        Self {
            layers,
            width: 1024,
            heads: 16,
            kv_heads: 8,
            head_width: 128,
            feed_forward: 3072,
            vocabulary: 151_936,
            encoding: INT8,
            qk_norms: true,
            tied: true,
            ..Self::default()
        }
    }

    /// Qwen3-30B-A3B, which has 48 layers, as Q4_K_M.
    pub fn qwen3_30b_a3b(layers: usize) -> Self {
        Self {
            width: 2048,
            heads: 32,
            kv_heads: 4,
            head_width: 128,
            vocabulary: 151_936,
            qk_norms: true,
            experts: Some(ExpertShape::new(128, 8, 768)),
            ..Self::q4_k_m(layers)
        }
    }

    /// Qwen3.5-35B-A3B, which has 40 layers, as Q4_K_M. It rotates whole heads here.
    pub fn qwen3_5_35b_a3b(layers: usize) -> Self {
        let experts =
            ExpertShape { shared: Some((512, TWO_LEVEL4)), ..ExpertShape::new(256, 8, 512) };
        let delta_net = DeltaShape {
            key_heads: 16,
            value_heads: 32,
            key_width: 128,
            value_width: 128,
            attention_every: 4,
        };
        Self {
            width: 2048,
            heads: 16,
            kv_heads: 2,
            head_width: 256,
            vocabulary: 248_320,
            qk_norms: true,
            gated_attention: true,
            experts: Some(experts),
            delta_net: Some(delta_net),
            ..Self::q4_k_m(layers)
        }
    }

    /// Qwen3.8-Flash-Next, which has 48 layers, in four bits where its widths allow blocks of 256.
    pub fn qwen3_8_flash_next(layers: usize) -> Self {
        let older = Self::qwen3_5_35b_a3b(layers);
        let int4 = Encoding::Grouped(Grouped::symmetric(4));
        Self {
            width: 2560,
            heads: 24,
            experts: Some(ExpertShape {
                shared: Some((640, int4)),
                ..ExpertShape::new(512, 10, 640)
            }),
            down_encoding: Some(int4),
            delta_net: older.delta_net.map(|shape| DeltaShape { value_heads: 48, ..shape }),
            streams: Some(StreamShape { count: 4, rank: 320, ngram_heads: 8, ngram_width: 160 }),
            indexed_blocks: Some(512),
            three_axes: true,
            ..older
        }
    }

    /// gpt-oss-20b, which has 24 layers, with MXFP4 experts and the rest as Q8_0.
    pub fn gpt_oss_20b(layers: usize) -> Self {
        let experts = ExpertShape {
            encoding: Some(FP4),
            biases: true,
            activation: Activation::ClampedSilu { limit: 7.0, slope: 1.702 },
            ..ExpertShape::new(32, 4, 2880)
        };
        Self {
            layers,
            width: 2880,
            heads: 64,
            kv_heads: 8,
            head_width: 64,
            vocabulary: 201_088,
            encoding: INT8,
            window: Some(128),
            alternating_windows: true,
            sinks: true,
            biases: true,
            experts: Some(experts),
            ..Self::default()
        }
    }

    /// Six bits for the head and every down matrix. Real files have them for the down and value
    /// matrices of half their layers.
    fn q4_k_m(layers: usize) -> Self {
        let wide = Some(TWO_LEVEL6);
        Self {
            layers,
            encoding: TWO_LEVEL4,
            down_encoding: wide,
            head_encoding: wide,
            ..Self::default()
        }
    }
}
