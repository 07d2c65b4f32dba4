//! A damaged file is refused or can be read, and never panics. The fuzzer drives these functions too.
//!
//! An input's first byte chooses a fixture. Each four after it are an edit: what, where, and a value.

use std::{fs, path::Path};

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::{Value, json};
use volano_checkpoint::Checkpoint;

use crate::fixture;

const GGUFS: [&str; 8] = [
    "gguf/types.gguf",
    "quantized/types.gguf",
    "gguf/qwen3-yarn.gguf",
    "converted/gemma3.gguf",
    "converted/gemma4_moe.gguf",
    "converted/gpt_oss_mxfp4.gguf",
    "converted/qwen3_5_moe.gguf",
    "converted/qwen3_next.gguf",
];
const FOLDERS: [&str; 12] = [
    "quantized/awq",
    "quantized/compressed-tensors",
    "quantized/fp8",
    "quantized/gptq",
    "quantized/gptq_v2",
    "quantized/mlx",
    "quantized/modelopt",
    "quantized/mxfp4",
    "quantized/qwen2-gptq",
    "gpt_oss_mxfp4",
    "gemma4_moe",
    "qwen3_5_moe",
];
const DTYPES: [Dtype; 8] = {
    use Dtype::{BF16, F8_E4M3, F16, F32, I32, I64, U8, U32};
    [BF16, F8_E4M3, F16, F32, I32, I64, U8, U32]
};

/// Small numbers as they are, and then those next to a power of two.
fn number(value: u8) -> u64 {
    match value {
        ..128 => value.into(),
        128..192 => 1 << (value % 64),
        _ => u64::MAX >> (value % 64),
    }
}

fn edits(input: &[u8]) -> impl Iterator<Item = (u8, usize, u8)> {
    let edit = |&[action, high, low, value]: &[u8; 4]| {
        (action, u16::from_be_bytes([high, low]).into(), value)
    };
    input.as_chunks().0.iter().take(16).map(edit)
}

fn damage_bytes(bytes: &mut Vec<u8>, within: usize, (action, place, value): (u8, usize, u8)) {
    let start = place % (within.min(bytes.len()) + 1);
    let mut overwrite = |new: &[u8]| bytes[start..].iter_mut().zip(new).for_each(|(b, n)| *b = *n);
    match action % 16 {
        0 => bytes.truncate(start),
        1 => bytes.insert(start, value),
        2..5 => overwrite(&number(value).to_le_bytes()),
        5..8 => overwrite(&number(value).to_le_bytes()[..4]),
        _ => overwrite(&[value]),
    }
}

/// Opens a GGUF file with a damaged header, which it writes in `scratch`.
pub fn gguf(input: &[u8], scratch: &Path) -> Option<Checkpoint> {
    const HEADER_BYTES: usize = 4096;
    let (&choice, input) = input.split_first()?;
    let mut bytes = fs::read(fixture(GGUFS[usize::from(choice) % GGUFS.len()])).unwrap();
    edits(input).for_each(|edit| damage_bytes(&mut bytes, HEADER_BYTES, edit));
    let path = scratch.join("model.gguf");
    fs::write(&path, bytes).unwrap();
    read(&path)
}

/// Opens a folder whose safetensors are sound, but whose tensors and settings do not fit together.
pub fn weight_layouts(input: &[u8], scratch: &Path) -> Option<Checkpoint> {
    let (&choice, input) = input.split_first()?;
    let folder = fixture(FOLDERS[usize::from(choice) % FOLDERS.len()]);
    let [config, weights] = ["config.json", "model.safetensors"];
    let mut settings = serde_json::from_slice(&fs::read(folder.join(config)).unwrap()).unwrap();
    let file = fs::read(folder.join(weights)).unwrap();
    let mut tensors = SafeTensors::deserialize(&file).unwrap().tensors();
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    let mut tensors = Vec::from_iter(
        tensors
            .into_iter()
            .map(|(name, view)| (name, view.dtype(), view.shape().to_vec(), view.data().to_vec())),
    );

    for (action, place, value) in edits(input) {
        let (index, inner) = (place % tensors.len(), place / tensors.len());
        let (name, dtype, shape, data) = &mut tensors[index];
        let axis = inner % shape.len().max(1);
        match (action % 12, shape.get_mut(axis)) {
            (0, _) => name.push('x'),
            (1, _) => *dtype = DTYPES[usize::from(value) % DTYPES.len()],
            (2, _) => shape.insert(axis, usize::from(value % 3)),
            (3, Some(_)) => _ = shape.remove(axis),
            (4, Some(size)) => *size = value.into(),
            (5, Some(size)) => *size = *size * usize::from(value % 5) / 2,
            (6, _) => shape.reverse(),
            (7, _) => damage_bytes(data, usize::MAX, (action / 12, inner, value)),
            _ => damage_setting(&mut settings, action / 12, place, value),
        }
    }

    let mut views = Vec::new();
    for (name, dtype, shape, data) in &mut tensors {
        let count = shape.iter().try_fold(1, |count: usize, &size| count.checked_mul(size));
        data.resize(count.filter(|&count| count < 1 << 20)? * dtype.bitsize() / 8, 1);
        views.push((&**name, TensorView::new(*dtype, shape.clone(), data).unwrap()));
    }
    fs::write(scratch.join(weights), safetensors::serialize(views, None).unwrap()).unwrap();
    fs::write(scratch.join(config), settings.to_string()).unwrap();
    read(scratch)
}

fn damage_setting(settings: &mut Value, action: u8, place: usize, value: u8) {
    fn leaves(value: &mut Value) -> Vec<&mut Value> {
        match value {
            Value::Object(fields) => fields.values_mut().flat_map(leaves).collect(),
            Value::Array(items) => items.iter_mut().flat_map(leaves).collect(),
            leaf => vec![leaf],
        }
    }
    let mut leaves = leaves(settings);
    let count = leaves.len();
    *leaves[place % count] = match action % 8 {
        0 => Value::Null,
        1 => json!(value.is_multiple_of(2)),
        2 => json!(-f64::from(value) / 2.0),
        3 => leaves[usize::from(value) % count].clone(),
        _ => json!(number(value)),
    };
}

/// A tensor that is handed out must give its rows, and an order of columns must be one.
fn read(path: &Path) -> Option<Checkpoint> {
    let checkpoint = Checkpoint::open_path(path).ok()?;
    let _ = checkpoint.text();
    for name in checkpoint.tensor_names() {
        let Ok(matrix) = checkpoint.stacked(name, checkpoint.shape(name).unwrap()) else {
            continue;
        };
        for row in [0, matrix.rows - 1] {
            matrix.decode(row..row + 1).unwrap();
        }
        if let Some(mut order) = checkpoint.column_order(name).map(|order| order.to_vec()) {
            order.sort_unstable();
            assert!(order.into_iter().eq(0..matrix.columns as u32), "{name}");
        }
    }
    Some(checkpoint)
}

#[cfg(test)]
fn assert_some_open_and_some_do_not(harness: fn(&[u8], &Path) -> Option<Checkpoint>) {
    let (scratch, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(0));
    let inputs = (0..1000).map(|case| Vec::from_iter((0..5 + case % 3 * 4).map(|_| rng.u8(..))));
    let opened = inputs.filter_map(|input| harness(&input, scratch.path())).count();
    assert!((100..900).contains(&opened), "{opened}");
}

#[test]
fn damaged_ggufs() {
    assert_some_open_and_some_do_not(gguf);
}

#[test]
fn damaged_weight_layouts() {
    assert_some_open_and_some_do_not(weight_layouts);
}
