//! Gemma 3's tower: SigLIP on a square of one size, with the mean of each token's patches.

use serde_json::json;
use volano_checkpoint::{Framing, ImageFormat, Resampling, Sizing};
use volano_program::{Places, Rotary, Tiling};

use super::Sources;
use super::encoder::{self, Encoder, MAX_SIDE, MAX_TOKENS, PlainLayer, layer_norm};
use super::processor::Processor;
use crate::settings::{MAX_LAYERS, size_up_to};
use crate::{Result, Vision, graph::Input, modules::Modules};

pub(crate) fn tower(sources: &Sources<'_>) -> Result<Vision> {
    let config = &sources.config(&json!({
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12,
        "num_attention_heads": 12, "image_size": 224, "patch_size": 16,
    }))?;
    let outer = sources.checkpoint.config().with_defaults(&json!({ "mm_tokens_per_image": 256 }));
    let most_tokens = size_up_to(&outer, "mm_tokens_per_image", MAX_TOKENS)?;
    let (patch, pixels) = (encoder::patch_size(config)?, config.size("image_size")?);
    let (side, across) = (pixels / patch, most_tokens.isqrt());
    let merge = side / across;
    if across * across != most_tokens || across * merge * patch != pixels || merge > MAX_SIDE {
        let expected = format!("a square of whole patches for each of {most_tokens} tokens");
        return Err(config.invalid("image_size", expected).into());
    }
    let tiling = Tiling { patch, merge, most_tokens, places: Places::Stretched { side } };

    let Sources { checkpoint, processor, .. } = sources;
    let epsilon = config.positive("layer_norm_eps")?.unwrap_or(1e-6_f64) as f32;
    let modules = Modules::around(checkpoint, "post_layernorm.bias", "vision_tower.", epsilon);
    let mut encoder = Encoder::new(modules, config, tiling)?;
    let width = encoder.width;
    let weights = encoder.convolution("embeddings.patch_embedding", None, true)?;
    let table =
        encoder.modules.linear("embeddings.position_embedding", &[side * side, width], false)?;
    encoder.embed(processor.levels(true, [[0.5; 3]; 2])?, weights, table)?;

    let layer = PlainLayer {
        projections: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        others: ["layer_norm1", "self_attn.out_proj", "layer_norm2", "mlp.fc1", "mlp.fc2"],
        heads: encoder::even_heads(config, "num_attention_heads")?[0],
        rotary: Rotary::new([].into()),
        inner_width: config.size("intermediate_size")?,
        curve: encoder::curve(config)?,
    };
    for index in 0..size_up_to(config, "num_hidden_layers", MAX_LAYERS)? {
        encoder.plain_layer(&format!("encoder.layers.{index}"), &layer)?;
    }
    let Encoder { graph, modules, residual, .. } = &mut encoder;
    let patches = layer_norm(graph, modules, "post_layernorm", *residual)?;
    // SigLIP's own pooling.
    modules.skip("head");

    let name = "mm_input_projection_weight";
    let mut projector = Modules::around(checkpoint, name, "multi_modal_projector.", epsilon);
    projector.norm_offset = f32::from(!outer.flag("norms_include_one")?);
    let norm = Some(projector.norm("mm_soft_emb_norm", width)?);
    let weights = projector.matrix(name, &[width, sources.text_width()?])?.transposed(1)?;
    let output = encoder.pooled(patches, true, |graph, _, value| {
        graph.project(Input { value, norm }, vec![weights], "output")
    })?;

    Processor(processor.0.section("size")?).agrees(&[("height", pixels), ("width", pixels)])?;
    let marker = processor.token("boi_token", "<start_of_image>")?;
    let framing = Framing {
        before: format!("\n\n{marker}"),
        placeholder: processor.token("image_token", "<image_soft_token>")?,
        after: format!("{}\n\n", processor.token("eoi_token", "<end_of_image>")?),
        marker,
        // The placeholder may lie past the end of the embedding table.
        read_as: Some(0),
    };
    let resampling = processor.resampling(Resampling::Bilinear)?;
    let format = ImageFormat { sizing: Sizing::Square { side: pixels }, resampling, framing };
    Ok(Vision { tower: encoder.finish(vec![output])?, format })
}
