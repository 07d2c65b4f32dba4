//! What a config says about quantization. Most of a format shows in its tensors instead.

use serde_json::Value;

use crate::{CheckpointError, Config, Positive};

/// Of the formats of compressed-tensors, those that Volano reads.
const COMPRESSED: [&str; 9] = [
    "dense",
    "mixed-precision",
    "naive-quantized",
    "int-quantized",
    "float-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
];

#[derive(Debug)]
pub(crate) struct Scheme {
    pub(super) method: Method,
    /// Every size of a group or a block that the config names.
    pub(super) block_sizes: Vec<usize>,
}

#[derive(Debug)]
pub(super) enum Method {
    /// Names and types tell all. Older modelopt checkpoints have no settings in their config.
    Evident,
    Awq,
    Gptq {
        zeros_less_one: bool,
    },
    /// With the settings for all modules, and among them those for single ones.
    Mlx(Config),
}

impl Scheme {
    /// Refuses a format that Volano does not read.
    pub fn read(config: &Config) -> Result<Self, CheckpointError> {
        let mlx = config.section("quantization")?;
        let settings = config.section("quantization_config")?;
        let method = if mlx.raw("bits").is_some() {
            choice(&mlx, "mode", &["affine", "mxfp4"])?;
            Method::Mlx(mlx)
        } else {
            Method::read(&settings)?
        };

        let mut block_sizes = sizes(&settings, "weight_block_size")?;
        block_sizes.extend(sizes(&settings, "group_size")?);
        let groups = settings.section("config_groups")?;
        for group in groups.keys() {
            let weights = groups.section(group)?.section("weights")?;
            block_sizes.extend(sizes(&weights, "block_structure")?);
            block_sizes.extend(sizes(&weights, "group_size")?);
        }
        Ok(Self { method, block_sizes })
    }
}

impl Method {
    fn read(settings: &Config) -> Result<Self, CheckpointError> {
        let methods = ["fp8", "mxfp4", "modelopt", "compressed-tensors", "awq", "gptq"];
        let method = choice(settings, "quant_method", &methods)?;
        // Each of these needs a step at run time that the weights do not show.
        for key in ["transform_config", "rotation", "adapter"] {
            if settings
                .raw(key)
                .is_some_and(|value| value.as_object().is_none_or(|o| !o.is_empty()))
            {
                return Err(settings.unsupported(key, "use a quantization without it"));
            }
        }
        Ok(match method {
            Some("awq") => {
                choice(settings, "version", &["gemm"])?;
                choice(settings, "format", &["gemm"])?;
                settings.refuse_unless("bits", &4.into())?;
                settings.refuse_unless("zero_point", &true.into())?;
                Self::Awq
            }
            Some("gptq") => {
                let old = choice(settings, "checkpoint_format", &["gptq", "gptq_v2"])?;
                let new = choice(settings, "format", &["gptq", "gptq_v2"])?;
                Self::Gptq { zeros_less_one: old.or(new) != Some("gptq_v2") }
            }
            Some("compressed-tensors") => {
                choice(settings, "format", &COMPRESSED)?;
                choice(&settings.section("sparsity_config")?, "format", &["dense"])?;
                Self::Evident
            }
            _ => Self::Evident,
        })
    }
}

/// A setting that is absent or, in any case, one of `known`.
pub(super) fn choice(
    settings: &Config,
    key: &str,
    known: &[&'static str],
) -> Result<Option<&'static str>, CheckpointError> {
    let Some(found) = settings.get::<String>(key)? else { return Ok(None) };
    let way_out = || format!("it reads {}, and GGUF files", known.join(", "));
    let name = known.iter().find(|name| name.eq_ignore_ascii_case(&found));
    name.map(|&name| Some(name)).ok_or_else(|| settings.unsupported(key, way_out()))
}

/// One size or a list of them. A size of -1 means a whole row.
fn sizes(settings: &Config, key: &str) -> Result<Vec<usize>, CheckpointError> {
    Ok(match settings.raw(key) {
        Some(Value::Array(_)) => {
            settings.require::<Vec<Positive<usize>>>(key)?.iter().map(|size| size.0).collect()
        }
        Some(size) if *size != -1 => settings.positive(key)?.into_iter().collect(),
        _ => Vec::new(),
    })
}
