//! Quantized safetensors. Each format's tensors for a module become one weight with a plain name.

mod module;
mod scheme;
mod source;

use safetensors::Dtype::{self, BF16, F8_E4M3, F16, F32, I8, I32, U8, U32};
use volano_program::{Code, FloatType};

use super::part::{Part, Parts};
use crate::tensor::{Layout, Tensors};
use crate::{CheckpointError, Config};
use module::Module;
pub(crate) use scheme::Scheme;
use scheme::{Method, choice};
pub(crate) use source::Quantized;
use source::{Packing, Plane};

type Result<T> = std::result::Result<T, CheckpointError>;

const FLOATS: [Dtype; 3] = [F32, F16, BF16];

/// How the names end of tensors that serve to quantize activations or the cache, which Volano keeps
/// at its usual precision.
const FOR_ACTIVATIONS: [&str; 13] = [
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "activation_scale",
    ".output_scale",
    ".output_zero_point",
    ".kv_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".q_zero_point",
    ".k_zero_point",
    ".v_zero_point",
];

/// Takes the quantized weights out of `parts`.
pub(super) fn assemble(scheme: &Scheme, parts: &mut Parts) -> Result<Tensors> {
    share_scales_among_shards(parts);
    let mut tensors = Tensors::new();
    for name in parts.keys().cloned().collect::<Vec<_>>() {
        let Some(dtype) = parts.get(&name).map(|part| part.dtype) else { continue };
        let stem = |suffix| name.strip_suffix(suffix);
        let mut reader = Reader { parts, name: &name };
        let (module, weight) = match (&scheme.method, stem(".qweight"), stem(".weight")) {
            (Method::Awq, Some(stem), _) => (reader.awq(stem)?, format!("{stem}.weight")),
            (&Method::Gptq { zeros_less_one }, Some(stem), _) => {
                reader.set_aside_zero_bias(stem, &mut tensors)?;
                (reader.gptq(stem, zeros_less_one)?, format!("{stem}.weight"))
            }
            (Method::Mlx(settings), _, Some(stem)) if dtype == U32 => {
                (reader.mlx(stem, settings)?, name.clone())
            }
            _ => {
                if let Some(stem) = stem("_blocks").filter(|_| dtype == U8) {
                    (reader.blocks(stem)?, format!("{stem}.weight"))
                } else if let Some(stem) = stem("_packed").filter(|_| matches!(dtype, I32 | U8)) {
                    (reader.scaled(stem)?, stem.to_owned())
                } else if matches!(dtype, F8_E4M3 | I8 | U8) && reader.scale_name(&name).is_some() {
                    (reader.scaled(&name)?, name.clone())
                } else {
                    continue;
                }
            }
        };
        module.into_tensor(&scheme.block_sizes)?.add_to(&mut tensors, weight)?;
    }
    parts.retain(|name, _| !FOR_ACTIVATIONS.iter().any(|end| name.ends_with(end)));
    Ok(tensors)
}

/// A table in FP8 may be cut into `TABLE.shard_N.weight`, with one `TABLE.weight_scale` for all.
fn share_scales_among_shards(parts: &mut Parts) {
    let shared = |(name, part): (&String, &Part)| {
        let (table, _) = name.strip_suffix(".weight")?.rsplit_once(".shard")?;
        let scale =
            parts.get(&format!("{table}.weight_scale")).filter(|_| part.dtype == F8_E4M3)?;
        Some((format!("{name}_scale"), scale.clone()))
    };
    for (name, scale) in parts.iter().filter_map(shared).collect::<Vec<_>>() {
        parts.remove(&scale.name);
        parts.entry(name).or_insert(scale);
    }
}

/// Takes a module's tensors, starting from the `name` of its codes.
struct Reader<'a> {
    parts: &'a mut Parts,
    name: &'a str,
}

impl Reader<'_> {
    /// AWQ's GEMM layout: everything transposed, with eight outputs in each word.
    fn awq(&mut self, stem: &str) -> Result<Module> {
        let [codes, zeros, scales] = self.transposed(stem)?;
        let packed = |plane| Plane { packing: Packing::AcrossEvenFirst, bits: 4, ..plane };
        let shape = vec![codes.size()[0] * 8, codes.size()[1]];
        let module = Module::new(Code::unsigned(4), packed(codes), 0, scales);
        Ok(Module { shape, zero_points: Some(packed(zeros)), ..module })
    }

    /// GPTQ: everything transposed, with neighbouring codes of a row in each word. The width of the
    /// zero points gives the bits, which may differ between modules.
    fn gptq(&mut self, stem: &str, zeros_less_one: bool) -> Result<Module> {
        let [codes, zeros, scales] = self.transposed(stem)?;
        let [rows, words] = codes.size();
        let bits = zeros.size()[0] * 32 / rows;
        if !matches!(bits, 2..=4 | 8) {
            return Err(zeros.part.misfit("does not hold zero points of 2, 3, 4 or 8 bits"));
        }
        let packing = if zeros_less_one { Packing::AcrossLessOne } else { Packing::Across };
        Ok(Module {
            shape: vec![rows, words * 32 / bits],
            zero_points: Some(Plane { packing, bits, ..zeros }),
            groups: self.optional(stem, ".g_idx"),
            ..Module::new(Code::unsigned(bits as u8), Plane { bits, ..codes }, 0, scales)
        })
    }

    /// AutoGPTQ gives a bias of zeros to modules that have none.
    fn set_aside_zero_bias(&mut self, stem: &str, tensors: &mut Tensors) -> Result<()> {
        let name = format!("{stem}.bias");
        if let Some(bias) = self.parts.get(&name)
            && bias.contents()?.iter().all(|&byte| byte == 0)
        {
            let mut tensor = self.take(&name, "")?.into_tensor();
            tensor.layout = Ok(Layout::Filler);
            tensor.add_to(tensors, name)?;
        }
        Ok(())
    }

    /// MLX. The shapes give only the product of bits and group size, so the config gives the bits.
    fn mlx(&mut self, stem: &str, all: &Config) -> Result<Module> {
        let own = all.raw(stem).is_some_and(|value| value.is_object());
        let settings = if own { &all.section(stem)? } else { all };
        let is_affine = choice(settings, "mode", &["affine", "mxfp4"])? != Some("mxfp4");
        let bits = settings.positive("bits")?.unwrap_or(4);
        let scales = self.take(stem, ".scales")?.expect(if is_affine { &FLOATS } else { &[U8] })?;
        let (code, bits, offsets) = if is_affine {
            let offsets = self.take(stem, ".biases")?.expect(&[scales.dtype])?;
            (Code::unsigned(bits as u8), bits, Some(Plane::plain(offsets)))
        } else {
            (Code::Fp4, 4, None)
        };
        let codes = Plane { bits, ..Plane::plain(self.take(self.name, "")?) };
        let columns = codes.part.width() * 32 / bits;
        Ok(Module { offsets, ..Module::new(code, codes, columns, Plane::plain(scales)) })
    }

    /// MXFP4 as gpt-oss has it, with a dimension for the 16 bytes of each block.
    fn blocks(&mut self, stem: &str) -> Result<Module> {
        let scales = Plane::plain(self.take(stem, "_scales")?.expect(&[U8])?);
        let mut codes = self.take(self.name, "")?;
        if codes.shape != [&scales.part.shape[..], &[16]].concat() {
            return Err(codes.misfit("does not have 16 bytes for each scale"));
        }
        codes.shape.truncate(codes.shape.len().saturating_sub(2));
        codes.shape.push(scales.part.width() * 16);
        let columns = 2 * codes.width();
        Ok(Module::new(Code::Fp4, Plane { bits: 4, ..Plane::plain(codes) }, columns, scales))
    }

    /// The formats of transformers' FP8, compressed-tensors and modelopt, in which the names of a
    /// weight's other tensors extend its own, and the type of its codes says what they are.
    fn scaled(&mut self, weight: &str) -> Result<Module> {
        let scale_name = self.scale_name(weight).unwrap_or_else(|| format!("{weight}_scale"));
        let scales = Plane::plain(as_table(self.take(&scale_name, "")?));
        let shape = self.optional(weight, "_shape").map(Part::integers).transpose()?;
        let zeros = self.optional(weight, "_zero_point");
        let is_modelopt = self.parts.contains_key(&format!("{weight}_scale_2"));
        let (groups, outer_scales) = (self.optional(weight, "_g_idx"), self.outer_scales(weight)?);
        let codes = Plane::plain(self.take(self.name, "")?);
        let width = codes.part.width();
        let module = match codes.part.dtype {
            F8_E4M3 => Module::new(Code::Fp8, codes, width, scales),
            U8 if scales.part.float().is_some() => {
                return Err(codes.part.misfit("has float scales, as neither NVFP4 nor MXFP4 does"));
            }
            U8 => Module {
                merges_zeros: is_modelopt,
                ..Module::new(Code::Fp4, Plane { bits: 4, ..codes }, 2 * width, scales)
            },
            I8 => integers(Plane { bias: 128, ..codes }, width, scales, zeros)?,
            _ => {
                let columns = shape.and_then(|shape| usize::try_from(*shape.last()?).ok());
                let Some(columns @ 1..) = columns else {
                    return Err(codes.part.misfit(format!("needs its shape in {weight}_shape")));
                };
                integers(Plane { bits: width * 32 / columns, ..codes }, columns, scales, zeros)?
            }
        };
        Ok(Module { groups, outer_scales, ..module })
    }

    /// NVFP4's scales for whole matrices. modelopt multiplies by them; compressed-tensors divides.
    fn outer_scales(&mut self, weight: &str) -> Result<Option<Vec<f32>>> {
        let factors = self.optional(weight, "_scale_2").map(|part| (part, false));
        let divisors = || self.optional(weight, "_global_scale").map(|part| (part, true));
        let Some((part, divides)) = factors.or_else(divisors) else { return Ok(None) };
        let bytes = part.expect(&[F32])?.contents()?;
        let mut scales = vec![0.0; bytes.len() / 4];
        FloatType::F32.decode(&bytes, &mut scales);
        Ok(Some(scales.into_iter().map(|x| if divides { x.recip() } else { x }).collect()))
    }

    /// Despite its name, `scale_inv` multiplies the codes too.
    fn scale_name(&self, weight: &str) -> Option<String> {
        let names = ["_scale_inv", "_scale"].map(|suffix| format!("{weight}{suffix}"));
        names.into_iter().find(|name| self.parts.contains_key(name))
    }

    /// The codes, zero points and scales of AWQ and GPTQ.
    fn transposed(&mut self, stem: &str) -> Result<[Plane; 3]> {
        let zeros = self.take(stem, ".qzeros")?.expect(&[I32])?;
        let scales = self.take(stem, ".scales")?.expect(&FLOATS)?;
        let codes = self.take(self.name, "")?.expect(&[I32])?;
        if codes.shape.len() != 2 {
            return Err(codes.misfit("is not a matrix"));
        }
        Ok([codes, zeros, scales].map(|part| Plane { transposed: true, ..Plane::plain(part) }))
    }

    fn optional(&mut self, stem: &str, suffix: &str) -> Option<Part> {
        self.parts.remove(&format!("{stem}{suffix}"))
    }

    /// The codes come last, because the error for a missing tensor names them.
    fn take(&mut self, stem: &str, suffix: &str) -> Result<Part> {
        self.optional(stem, suffix).ok_or_else(|| {
            self.parts[self.name].misfit(format!("needs the tensor {stem}{suffix} beside it"))
        })
    }
}

/// Signed integers, which `codes` gives with half their range added.
fn integers(codes: Plane, columns: usize, scales: Plane, zeros: Option<Part>) -> Result<Module> {
    // Other widths are refused when the module is checked.
    let bits = codes.bits.clamp(1, 8);
    let scales = Plane::plain(scales.part.expect(&FLOATS)?);
    let Some(zeros) = zeros else {
        return Ok(Module::new(Code::signed(bits as u8), codes, columns, scales));
    };
    let zeros = Plane::plain(as_table(zeros.expect(&[I8, I32])?));
    let zeros = match zeros.part.dtype {
        I8 => Plane { bias: 1 << (bits - 1), ..zeros },
        _ => Plane { packing: Packing::Across, bits, ..zeros },
    };
    let module = Module::new(Code::unsigned(bits as u8), codes, columns, scales);
    Ok(Module { zero_points: Some(zeros), ..module })
}

/// A list has a number for each row, and modelopt leaves a dimension for the inside of its blocks.
fn as_table(mut part: Part) -> Part {
    match part.shape[..] {
        [rows] => part.shape = vec![rows, 1],
        [rows, 1, columns, 1] => part.shape = vec![rows, columns],
        _ => {}
    }
    part
}
