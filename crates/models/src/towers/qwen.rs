//! The tower of Qwen3-VL and of the later Qwens: a plain vision transformer at the image's own
//! resolution, whose patches are merged by an MLP.

use serde_json::json;
use volano_checkpoint::{FileFormat, Framing, ImageFormat, Resampling, Sizing};
use volano_program::{Curve, Places, Tiling, Value};

use super::Sources;
use super::encoder::{self, Encoder, MAX_SIDE, MAX_TOKENS, PlainLayer, layer_norm};
use super::processor::{Processor, Statistics};
use crate::settings::{MAX_LAYERS, size_up_to};
use crate::{Result, Vision, modules::Modules};

const DEEP_STACK: &str = "deepstack_visual_indexes";
/// Those of CLIP's training set.
const STATISTICS: Statistics =
    [[0.481_454_66, 0.457_827_5, 0.408_210_73], [0.268_629_54, 0.261_302_58, 0.275_777_11]];

/// With a further output from each of the layers that the config lists.
pub(crate) fn with_deep_stack(sources: &Sources<'_>) -> Result<Vision> {
    let config = sources.config(&json!({ DEEP_STACK: [8, 16, 24], "depth": 27 }))?;
    let (deep, layers): (Vec<usize>, _) = (config.require(DEEP_STACK)?, config.size("depth")?);
    let readers = sources.text.size("num_hidden_layers")?;
    if deep.len() > readers || !deep.iter().chain([&layers]).is_sorted_by(|a, b| a < b) {
        let expected = format!("at most {readers} ascending layers below {layers}");
        return Err(config.invalid(DEEP_STACK, expected).into());
    }
    tower(sources, &deep)
}

pub(crate) fn plain(sources: &Sources<'_>) -> Result<Vision> {
    sources.config(&json!({}))?.refuse_unless(DEEP_STACK, &json!([]))?;
    tower(sources, &[])
}

fn tower(sources: &Sources<'_>, deep: &[usize]) -> Result<Vision> {
    let config = &sources.config(&json!({
        "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16,
        "patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2,
        "num_position_embeddings": 2304,
    }))?;
    let patch = encoder::patch_size(config)?;
    let merge = size_up_to(config, "spatial_merge_size", MAX_SIDE)?;
    let frames = size_up_to(config, "temporal_patch_size", MAX_SIDE)?;
    let places = config.size("num_position_embeddings")?;
    let (processor, side) = (&sources.processor, places.isqrt());
    if side * side != places {
        return Err(config.invalid("num_position_embeddings", "a square number").into());
    }
    processor.agrees(&[
        ("patch_size", patch),
        ("merge_size", merge),
        ("temporal_patch_size", frames),
    ])?;
    let [least, most] = pixel_bounds(sources, (patch * merge).pow(2))?;
    let most_tokens = most / (patch * merge).pow(2);
    let tiling = Tiling { patch, merge, most_tokens, places: Places::Stretched { side } };

    let modules = Modules::around(sources.checkpoint, "pos_embed.weight", "model.visual.", 1e-6);
    let mut encoder = Encoder::new(modules, config, tiling)?;
    let weights = encoder.convolution("patch_embed.proj", Some(frames), true)?;
    let table = encoder.modules.linear("pos_embed", &[places, encoder.width], false)?;
    encoder.embed(processor.levels(true, STATISTICS)?, weights, table)?;

    let [heads, head_width] = encoder::even_heads(config, "num_heads")?;
    let layer = PlainLayer {
        projections: &["attn.qkv"],
        others: ["norm1", "attn.proj", "norm2", "mlp.linear_fc1", "mlp.linear_fc2"],
        heads,
        rotary: encoder::axial_rotary(config, ("num_heads", head_width), 10_000.0, [1, 2])?,
        inner_width: config.size("intermediate_size")?,
        curve: encoder::curve(config)?,
    };
    let (mut outputs, text_width) = (Vec::new(), sources.text_width()?);
    for index in 0..size_up_to(config, "depth", MAX_LAYERS)? {
        encoder.plain_layer(&format!("blocks.{index}"), &layer)?;
        if deep.contains(&index) {
            let module = format!("deepstack_merger_list.{}", outputs.len());
            outputs.push(merger(&mut encoder, &module, true, text_width)?);
        }
    }
    outputs.insert(0, merger(&mut encoder, "merger", false, text_width)?);

    let token = processor.token("image_token", "<|image_pad|>")?;
    let (marker, before, after) = (token.clone(), String::new(), String::new());
    let format = ImageFormat {
        sizing: Sizing::Within { least, most },
        resampling: processor.resampling(Resampling::Bicubic)?,
        framing: Framing { marker, before, placeholder: token, after, read_as: None },
    };
    Ok(Vision { tower: encoder.finish(outputs)?, format })
}

/// The MLP over a token's patches. Its norm is of each patch, or of the whole token.
fn merger(encoder: &mut Encoder<'_>, module: &str, of_token: bool, width: usize) -> Result<Value> {
    let (name, mut input) = (|part: &str| format!("{module}.{part}"), encoder.residual);
    if !of_token {
        input = layer_norm(&mut encoder.graph, &mut encoder.modules, &name("norm"), input)?;
    }
    encoder.pooled(input, false, |graph, modules, mut token| {
        if of_token {
            token = layer_norm(graph, modules, &name("norm"), token)?;
        }
        let all = graph.width(token);
        let first = modules.linear(&name("linear_fc1"), &[all, all], true)?;
        let inner = graph.project_curved(token, vec![first], Some(Curve::ExactGelu), "inner")?;
        let second = modules.linear(&name("linear_fc2"), &[width, all], true)?;
        graph.project(inner, vec![second], "output")
    })
}

/// The fewest and the most pixels of an image. The older names win, as in transformers.
fn pixel_bounds(sources: &Sources<'_>, token_pixels: usize) -> Result<[usize; 2]> {
    let Sources { checkpoint, processor: Processor(config), .. } = sources;
    // Those of the published models, or else the defaults of transformers.
    let usual =
        match checkpoint.format() == FileFormat::Gguf || checkpoint.random_weights().is_some() {
            true => [64, 16_384].map(|tokens| tokens * token_pixels),
            false => [56 * 56, 28 * 28 * 1280],
        };
    let size = config.section("size")?;
    let bound = |old, new, usual| -> Result<_> {
        let (holder, key) = if config.raw(old).is_some() { (config, old) } else { (&size, new) };
        let pixels = if config.raw("size").is_some() {
            holder.size(key)?
        } else {
            holder.positive(key)?.unwrap_or(usual)
        };
        Ok((holder, key, pixels))
    };
    let (_, _, least) = bound("min_pixels", "shortest_edge", usual[0])?;
    let (holder, key, most) = bound("max_pixels", "longest_edge", usual[1])?;
    let allowed = least.max(token_pixels)..=MAX_TOKENS * token_pixels;
    if !allowed.contains(&most) {
        let expected = format!("from {} to {}", allowed.start(), allowed.end());
        return Err(holder.invalid(key, expected).into());
    }
    Ok([least, most])
}
