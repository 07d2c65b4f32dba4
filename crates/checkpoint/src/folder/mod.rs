//! A folder as transformers saves it: `config.json` and safetensors.

mod text;

use std::{collections::BTreeSet, path::Path, sync::Arc};

use safetensors::{Dtype, tensor::Metadata};
use volano_program::FloatType;

use crate::file::{self, ModelFile};
use crate::tensor::{Layout, Tensor, Tensors, UnknownType};
use crate::{Checkpoint, CheckpointError, Config, FileFormat};
pub(crate) use text::{is_text_file, text};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";

pub(crate) fn open(folder: &Path) -> Result<Checkpoint, CheckpointError> {
    let config = read_config(folder)?;
    let mut tensors = Tensors::new();
    for name in weight_files(folder, folder.join(WEIGHTS).exists())? {
        add_tensors(&folder.join(name), &mut tensors)?;
    }
    Ok(Checkpoint { path: folder.to_owned(), format: FileFormat::Safetensors, config, tensors })
}

pub(crate) fn read_config(folder: &Path) -> Result<Config, CheckpointError> {
    let config = Config::read(&folder.join(CONFIG))?;
    // The second is MLX's spelling.
    match ["quantization_config", "quantization"].iter().find(|key| config.raw(key).is_some()) {
        Some(key) => Err(config.unsupported(key, "use the unquantized model or a GGUF of it")),
        None => Ok(config),
    }
}

/// The names of the safetensors files. As in transformers, a `whole` one wins over an index.
pub(crate) fn weight_files(folder: &Path, whole: bool) -> Result<Vec<String>, CheckpointError> {
    if whole {
        return Ok(vec![WEIGHTS.to_owned()]);
    }
    let map = Config::read(&folder.join(INDEX))?.section("weight_map")?;
    let shards = map.keys().map(|tensor| match map.require::<String>(tensor)? {
        shard if file::stays_inside(&shard) => Ok(shard),
        _ => Err(map.invalid(tensor, "a file inside the model's folder")),
    });
    Ok(shards.collect::<Result<BTreeSet<_>, _>>()?.into_iter().collect())
}

fn add_tensors(path: &Path, tensors: &mut Tensors) -> Result<(), CheckpointError> {
    let file = Arc::new(ModelFile::open(path)?);
    let prefix = file.read(0, 8, "its header")?;
    let header_bytes = u64::from_le_bytes(std::array::from_fn(|i| prefix[i]));
    let header: Metadata = serde_json::from_slice(&file.read(8, header_bytes, "its header")?)
        .map_err(|error| CheckpointError::corrupt(path, format!("in its header, {error}")))?;
    let mut stored: Vec<_> = header.tensors().into_iter().collect();
    stored.sort_by_key(|(_, info)| info.data_offsets);
    for (name, info) in stored {
        let tensor = Tensor {
            name: name.clone(),
            file: file.clone(),
            start: (8 + header_bytes).saturating_add(info.data_offsets.0 as u64),
            shape: info.shape.clone(),
            layout: layout(info.dtype),
            interleaved: None,
        };
        tensor.add_to(tensors, name)?;
    }
    Ok(())
}

fn layout(dtype: Dtype) -> Result<Layout, UnknownType> {
    match dtype {
        Dtype::F32 => Ok(Layout::Float(FloatType::F32)),
        Dtype::F16 => Ok(Layout::Float(FloatType::F16)),
        Dtype::BF16 => Ok(Layout::Float(FloatType::Bf16)),
        _ => Err(UnknownType { name: dtype.to_string(), known: "F32, F16, BF16".to_owned() }),
    }
}
