//! Quantized formats, on the fixtures of `scripts/make_format_fixtures.py`.

use std::{collections::BTreeMap, fs, path::Path};

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};
use volano_checkpoint::{Checkpoint, CheckpointError};
use volano_program::{EncodedRows, Encoding, FloatType, Matrix};

use crate::{assert_says, fixture};

const FOLDERS: [&str; 8] =
    ["mxfp4", "fp8", "modelopt", "compressed-tensors", "awq", "gptq", "gptq_v2", "mlx"];

fn open(name: &str) -> Checkpoint {
    Checkpoint::open_path(fixture("quantized").join(name)).unwrap()
}

fn whole(checkpoint: &Checkpoint, name: &str) -> Result<Matrix, CheckpointError> {
    checkpoint.stacked(name, checkpoint.shape(name).unwrap())
}

/// Compares every module with its library's decoding, and lists their encodings.
fn check(name: &str) -> String {
    let checkpoint = open(name);
    let mut encodings = Vec::new();
    for module in checkpoint.tensor_names().filter_map(|name| name.strip_suffix(".decoded")) {
        let (weight, decoded) = (format!("{module}.weight"), format!("{module}.decoded"));
        let ours = checkpoint.stacked(&weight, checkpoint.shape(&decoded).unwrap()).unwrap();
        let theirs = whole(&checkpoint, &decoded).unwrap().decode(0..ours.rows).unwrap();
        let order = checkpoint.column_order(&weight).unwrap_or((0..ours.columns as u32).collect());
        let theirs =
            theirs.chunks(ours.columns).flat_map(|row| order.iter().map(|&at| row[at as usize]));

        // Runs of any length and start, each appended to the last.
        let mut encoded = EncodedRows::default();
        let cuts = [0, 1, 1, 3, 11, 30, usize::MAX].map(|row| row.min(ours.rows));
        for run in cuts.windows(2) {
            encoded.bypasses_cache ^= true;
            ours.source.append(run[0]..run[1], &mut encoded).unwrap();
        }
        let mut weights = vec![0.0; ours.rows * ours.columns];
        encoded.decode(ours.encoding, &mut weights);
        // This library gives its 4-bit floats in bf16 only.
        let is_rounded = (name, module) == ("compressed-tensors", "nvfp4");
        let float = if is_rounded { FloatType::Bf16 } else { FloatType::F32 };
        for (index, (ours, theirs)) in weights.into_iter().zip(theirs).enumerate() {
            let ours = float.round(ours);
            assert!(ours.to_bits() == theirs.to_bits(), "{module}[{index}]: {ours} for {theirs}");
        }
        encodings.push(format!("{module}={}", ours.encoding));
    }
    assert_eq!(checkpoint.tensor_names().count(), 2 * encodings.len(), "a tensor is left over");
    encodings.join(" ")
}

#[test]
fn gguf() {
    let encodings = "IQ4_NL=iq4/32 IQ4_XS=iq4/32/256 MXFP4=fp4/32 Q2_K=int2/16/256+offset \
                     Q3_K=int3/16/256 Q4_1=int4/32+offset Q5_1=int5/32+offset";
    assert_eq!(check("types.gguf"), encodings);
}

#[test]
fn mxfp4() {
    assert_eq!(check("mxfp4"), "experts.down_proj=fp4/32");
}

#[test]
fn fp8() {
    assert_eq!(check("fp8"), "block=fp8/128 experts=fp8/32 exponents=fp8/32 tensor=fp8/16");
}

#[test]
fn modelopt() {
    assert_eq!(check("modelopt"), "block=fp8/32 channel=fp8/64 nvfp4=fp4/16 tensor=fp8/64");
}

#[test]
fn compressed_tensors() {
    let encodings = "fp8_block=fp8/64 fp8_channel=fp8/64 fp8_tensor=fp8/64 int3_zeros=int3/32+zero \
        int4=int4/128 int4_tensor_zero=int4/64+zero int4_zeros=int4/32+zero int8=int8/64 \
        int8_zeros=int8/64+zero mxfp4=fp4/32 mxfp8=fp8/32 nvfp4=fp4/16 plain_int4=int8/32 \
        plain_int8=int8/64 plain_int8_zeros=int8/64+zero";
    assert_eq!(check("compressed-tensors"), encodings);
}

#[test]
fn awq() {
    assert_eq!(check("awq"), "narrow=int4/32+zero usual=int4/128+zero");
}

#[test]
fn gptq() {
    let encodings = "act_order=int4/32+zero int2=int2/32+zero int3=int3/32+zero int4=int4/32+zero \
                     int8=int8/32+zero rows=int4/32+zero";
    assert_eq!([check("gptq"), check("gptq_v2")], [encodings; 2]);
    let has_order = |name| open("gptq").column_order(name).is_some();
    assert!(has_order("act_order.weight") && !has_order("int4.weight"));
}

#[test]
fn mlx() {
    let encodings = "experts=int4/64+offset int2=int2/32+offset int3=int3/32+offset \
        int5=int5/32+offset int6=int6/32+offset int8=int8/32+offset mxfp4=fp4/32 \
        usual=int4/64+offset wide=int3/128+offset";
    assert_eq!(check("mlx"), encodings);
}

/// A fixture's files, to change.
#[derive(Clone)]
struct Files {
    config: Value,
    tensors: BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>,
}

impl Files {
    fn of(name: &str) -> Self {
        let read = |file| fs::read(fixture("quantized").join(name).join(file)).unwrap();
        let bytes = read("model.safetensors");
        let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
        Self {
            config: serde_json::from_slice(&read("config.json")).unwrap(),
            tensors: tensors
                .filter(|(name, _)| !name.ends_with(".decoded"))
                .map(|(name, view)| (name, (view.dtype(), view.shape().into(), view.data().into())))
                .collect(),
        }
    }

    fn open(&self, folder: &TempDir) -> Result<Checkpoint, CheckpointError> {
        let views = self.tensors.iter().map(|(name, (dtype, shape, bytes))| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
        });
        let write = |name, bytes: &[u8]| fs::write(folder.path().join(name), bytes).unwrap();
        write("model.safetensors", &safetensors::serialize(views, None).unwrap());
        write("config.json", self.config.to_string().as_bytes());
        Checkpoint::open_path(folder.path())
    }
}

#[test]
fn settings_that_are_not_implemented_are_refused() {
    for (name, key, value) in [
        ("awq", "version", json!("gemv")),
        ("awq", "zero_point", json!(false)),
        ("gptq", "checkpoint_format", json!("marlin")),
        ("compressed-tensors", "format", json!("marlin-24")),
        ("compressed-tensors", "sparsity_config", json!({ "format": "sparse-bitmask" })),
        ("compressed-tensors", "transform_config", json!({ "config_groups": {} })),
    ] {
        let mut files = Files::of(name);
        files.config["quantization_config"][key] = value;
        assert_says(files.open(&tempdir().unwrap()), &["config.json", key]);
    }
    let mut files = Files::of("mlx");
    files.config["quantization"]["int8"]["mode"] = json!("mxfp8");
    assert_says(files.open(&tempdir().unwrap()), &["quantization.int8.mode", "mxfp8"]);
}

#[test]
fn tensors_that_do_not_go_together_are_named() {
    let changed = |name, change: &dyn Fn(&mut Files)| {
        let (mut files, folder) = (Files::of(name), tempdir().unwrap());
        change(&mut files);
        files.open(&folder)
    };
    let missing = changed("awq", &|files| drop(files.tensors.remove("usual.qzeros")));
    assert_says(missing, &["usual.qweight", "usual.qzeros"]);
    let uneven = changed("gptq", &|files| files.tensors.get_mut("int4.g_idx").unwrap().2[0] = 1);
    assert_says(uneven, &["int4.g_idx", "equal groups"]);
    let other = changed("fp8", &|f| f.tensors.get_mut("block.weight").unwrap().0 = Dtype::F8_E5M2);
    assert_says(whole(&other.unwrap(), "block.weight"), &["block.weight", "F8_E5M2"]);
}

#[test]
fn whatever_opens_with_a_damaged_tensor_can_be_read() {
    let (folder, mut refused, mut read) = (tempdir().unwrap(), 0, 0);
    for sound in FOLDERS.map(Files::of) {
        for (name, (dtype, shape, bytes)) in &sound.tensors {
            let (count, size) = (shape.iter().product::<usize>(), dtype.bitsize() / 8);
            let damaged = [
                None,
                Some((*dtype, vec![count], bytes.clone())),
                Some((*dtype, shape.iter().rev().copied().collect(), bytes.clone())),
                Some((*dtype, vec![], bytes[..size].to_vec())),
                Some((*dtype, shape.clone(), vec![0x7f; bytes.len()])),
                Some((Dtype::U8, shape.clone(), bytes[..count].to_vec())),
            ];
            for tensor in damaged {
                let mut files = sound.clone();
                let module = name.split_inclusive('.').next().unwrap();
                files.tensors.retain(|other, _| other != name && other.starts_with(module));
                files.tensors.extend(tensor.map(|tensor| (name.clone(), tensor)));
                let Ok(checkpoint) = files.open(&folder) else {
                    refused += 1;
                    continue;
                };
                for matrix in checkpoint.tensor_names().flat_map(|name| whole(&checkpoint, name)) {
                    read += matrix.decode(0..matrix.rows).unwrap().len();
                }
            }
        }
    }
    assert!(refused > 0 && read > 0);
}

#[test]
fn a_mapped_file_that_shrinks_is_an_error() {
    let folder = tempdir().unwrap();
    let matrix = whole(&Files::of("awq").open(&folder).unwrap(), "usual.weight").unwrap();
    matrix.decode(0..8).unwrap();
    fs::write(folder.path().join("model.safetensors"), "").unwrap();
    assert_says(matrix.decode(0..8), &["usual.qweight", "model.safetensors"]);
}

#[test]
fn random_weights_take_their_format_wherever_it_fits() {
    let open = |path: &Path, name: &str| Checkpoint::open_random(path, name.parse().ok());
    let random = open(&fixture("llama"), "Q4_K+mxfp4").unwrap();
    let encoding =
        |name, shape: &[usize]| random.stacked(name, shape).unwrap().encoding.to_string();
    assert_eq!(encoding("mlp.up_proj.weight", &[8, 512]), "int4/32/256+offset");
    assert_eq!(encoding("mlp.experts.up_proj.weight", &[2, 8, 96]), "fp4/32");
    assert_eq!(encoding("mlp.gate.weight", &[8, 512]), "bf16");
    assert!(random.random_weights().unwrap().substitutions().is_empty());
    assert_eq!(encoding("mlp.up_proj.weight", &[8, 96]), "int4/32+offset");
    assert_eq!(encoding("mlp.up_proj.weight", &[8, 72]), "bf16");
    assert_eq!(random.random_weights().unwrap().substitutions().len(), 2);
    assert_says(random.values("norm.weight", &[1 << 30]), &["norm.weight", "too large"]);

    let own = open(&fixture("quantized/mxfp4/config.json"), "").unwrap();
    assert_eq!(own.random_weights().unwrap().format().to_string(), "bf16+mxfp4");
    assert_eq!(own.matrix("lm_head.weight", 8, 64).unwrap().encoding, Encoding::ALL[2]);
    assert_says(open(&fixture("quantized/mlx"), ""), &["quantization", "given a format"]);
    assert_says(open(&fixture("gguf/types.gguf"), "bf16"), &["types.gguf", "config.json"]);
}
