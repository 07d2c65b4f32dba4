//! Every device's prefill and decode logprobs against those of transformers in f32.

use std::{fs, ops::Range};

use safetensors::SafeTensors;
use volano_checkpoint::Checkpoint;
use volano_models::{Model, Vision};
use volano_program::reference::{Reference, log_sum_exp};
use volano_program::{
    Backend, Capacity, Coordinates, Device, Embedding, Given, Input, Kind, Output, PAGE_TOKENS,
    PageId, Picture, Row, Sequence, SlotId, Step, TokenId,
};

use crate::fixture::{CONVERTED, SEEING, Variant, fixture, open, read_json};

/// Where the decode run's prompt ends, unless it has images: before the first page does.
const PROMPT_TOKENS: usize = 50;

/// The mean error that a run may have, in nats.
#[derive(Clone, Copy)]
pub enum Limit {
    /// For the same arithmetic in another order.
    Exact,
    /// One and a half times that of transformers' own run in bf16.
    Rounded,
    /// For quantized weights, whose activations may be quantized too.
    Quantized,
}

/// A text, and transformers' likeliest tokens after each of its positions.
pub struct Expected {
    pub tokens: Vec<TokenId>,
    ids: Vec<TokenId>,
    logprobs: Vec<f32>,
    bf16_error: f32,
    prompt_length: usize,
    /// For each token, or none at all.
    coordinates: Vec<[u32; 3]>,
    /// Each with the position of its first token.
    pictures: Vec<(usize, Picture)>,
    /// The vector that stands in at each position, where one does.
    stand_ins: Vec<Vec<f32>>,
}

impl Expected {
    pub fn read(name: &str) -> Self {
        let bytes = fs::read(fixture(&format!("{name}.safetensors"))).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let words = |name| file.tensor(name).unwrap().data().as_chunks::<4>().0.iter().copied();
        let numbers = |name| {
            file.tensor(name).map_or(vec![], |_| words(name).map(u32::from_le_bytes).collect())
        };
        let picture = |(index, start): (usize, u32)| {
            let pixels = file.tensor(&format!("pixels.{index}")).unwrap();
            (start as usize, Picture { width: pixels.shape()[1], rgb: pixels.data().to_vec() })
        };
        Self {
            prompt_length: numbers("prompt_length").first().map_or(PROMPT_TOKENS, |&n| n as usize),
            coordinates: numbers("coordinates").as_chunks().0.to_vec(),
            pictures: numbers("image_starts").into_iter().enumerate().map(picture).collect(),
            stand_ins: Vec::new(),
            tokens: numbers("tokens"),
            ids: numbers("ids"),
            logprobs: words("logprobs").map(f32::from_le_bytes).collect(),
            bf16_error: words("bf16_error").map(f32::from_le_bytes).sum(),
        }
    }

    /// Runs the tower on the pictures.
    fn see(&mut self, device: &dyn Device, Vision { tower, format }: Vision) {
        let width = tower.output_width();
        let mut encoder = device.load_tower(&tower.limited(70), &|_| {}).unwrap();
        for (start, picture) in &self.pictures {
            self.stand_ins.resize(*start, Vec::new());
            self.stand_ins.extend(encoder.encode(picture).unwrap().chunks(width).map(Vec::from));
            let ids = &mut self.tokens[*start..self.stand_ins.len()];
            ids.fill(format.framing.read_as.unwrap_or(ids[0]));
        }
    }

    fn embeddings(&self, positions: Range<usize>) -> Vec<Embedding> {
        let all = self.stand_ins.get(positions.start..).unwrap_or_default();
        let runs = all[..positions.len().min(all.len())].chunk_by(|a, b| a.len() == b.len());
        let mut end = 0;
        let embeddings = runs.map(|run| {
            end += run.len();
            Embedding { start: end - run.len(), vectors: run.concat().into() }
        });
        embeddings.filter(|embedding| !embedding.vectors.is_empty()).collect()
    }

    /// A prompt lists them, and a reply lags behind its positions.
    fn coordinates(&self, kind: Kind, positions: Range<usize>) -> Coordinates {
        let listed = self.coordinates.get(positions).filter(|_| kind == Kind::Prompt);
        let last = self.coordinates.iter().enumerate().next_back();
        let lag = last.map_or(0, |(position, last)| position as u32 - last[0]);
        Coordinates { listed: listed.unwrap_or_default().to_vec(), lag }
    }

    /// The tokens that were kept after a position, with their logprobs.
    pub fn likeliest(&self, position: usize) -> impl ExactSizeIterator<Item = (TokenId, f32)> {
        let kept = self.ids.len() / self.positions();
        self.ids.iter().copied().zip(self.logprobs.iter().copied()).skip(position * kept).take(kept)
    }

    pub fn limit(&self, limit: Limit) -> f32 {
        match limit {
            Limit::Exact => 1e-4,
            Limit::Rounded => 1.5 * self.bf16_error,
            Limit::Quantized => 0.1,
        }
    }

    pub fn positions(&self) -> usize {
        self.tokens.len() - 1
    }

    /// Runs `positions` as one step, and returns each one's mean error in the kept logprobs.
    fn errors(
        &self,
        backend: &mut dyn Backend,
        windowed: bool,
        kind: Kind,
        positions: Range<usize>,
    ) -> Vec<f32> {
        let given = Given {
            kind,
            position: positions.start as u32,
            tokens: self.tokens[positions.clone()].to_vec(),
            embeddings: self.embeddings(positions.clone()),
            output: Output::Score(self.tokens[1..][positions.clone()].to_vec()),
        };
        let pages: Vec<_> = (0..positions.end.div_ceil(PAGE_TOKENS) as u32).map(PageId).collect();
        let window_pages = if windowed { pages.clone() } else { Vec::new() };
        let row = Row {
            slot: SlotId(0),
            pages,
            window_pages,
            input: Input::Given(given),
            coordinates: self.coordinates(kind, positions.clone()),
        };
        backend.forward(&Step { rows: vec![row] }).unwrap();
        let logits = backend.logits().unwrap();
        backend.sample(&[]).unwrap();
        let scored = backend.receive().unwrap().remove(0).unwrap();
        assert_eq!(scored.len(), positions.len());

        let vocabulary = logits.len() / scored.len();
        let mut errors = Vec::new();
        for ((position, logits), token) in positions.zip(logits.chunks(vocabulary)).zip(scored) {
            let total = log_sum_exp(logits).expect("the logits should be finite");
            let logprob = |id: TokenId| logits[id as usize] - total;
            assert!((token.logprob - logprob(self.tokens[position + 1])).abs() < 1e-3);
            let wanted = self.likeliest(position);
            let kept = wanted.len();
            let sum: f32 = wanted.map(|(id, expected)| (logprob(id) - expected).abs()).sum();
            errors.push(sum / kept as f32);
        }
        errors
    }
}

/// `name` is that of the expected values.
fn compare(device: &dyn Device, model: Model, name: &str, limit: Limit) {
    let (mut expected, program) = (Expected::read(name), &model.program);
    if !expected.pictures.is_empty() {
        expected.see(device, model.vision.unwrap().unwrap());
    }
    let capacity = Capacity {
        slots: 1,
        pages: 4,
        window_pages: 4,
        snapshots: 0,
        context: 256,
        prompt_tokens: 256,
        outputs: 256,
        queued_steps: 1,
        experts: None,
    };
    let backend = &mut *device.load(program, &capacity, &|_| {}).unwrap();
    let windowed = program.window().is_some();
    let sequence = Sequence { budget: u32::MAX, ..Sequence::default() };

    // Decode goes first, so that it cannot lean on what the prefill leaves in the cache.
    backend.admit(SlotId(0), &sequence).unwrap();
    expected.errors(backend, windowed, Kind::Prompt, 0..expected.prompt_length);
    let decode: Vec<f32> = (expected.prompt_length..expected.positions())
        .flat_map(|position| {
            expected.errors(backend, windowed, Kind::Generated, position..position + 1)
        })
        .collect();
    backend.admit(SlotId(0), &sequence).unwrap();
    // The prompt comes in two pieces, so that state must cross both a cut and a chunk's end.
    // The cut lies inside the first image, if there is one and it may.
    let cut = match expected.pictures.get(1) {
        Some((second, _)) if program.keeps_images_whole() => *second,
        Some(_) => PAGE_TOKENS,
        None => PROMPT_TOKENS.next_multiple_of(program.prompt_alignment()),
    };
    let prefill: Vec<f32> = [0..cut, cut..expected.positions()]
        .into_iter()
        .flat_map(|positions| expected.errors(backend, windowed, Kind::Prompt, positions))
        .collect();

    let limit = expected.limit(limit);
    let [prefill, decode] =
        [prefill, decode].map(|errors| errors.iter().sum::<f32>() / errors.len() as f32);
    let report = format!("{name}: prefill errs by {prefill:.2e}, decode by {decode:.2e}");
    println!("{}, {report}", device.name());
    assert!(prefill <= limit && decode <= limit, "{report}; the limit is {limit:.2e}");
}

/// Every case of a family, in both spellings of its config, and then llama.cpp's conversion of it.
fn family(device: &dyn Device, family: &str, limit: Limit) {
    let files = fs::read_dir(fixture(family).join("cases")).unwrap();
    let names = files.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let cases: Vec<_> =
        names.filter_map(|name| name.strip_suffix(".json").map(str::to_owned)).collect();
    assert!(!cases.is_empty());
    for case in cases {
        let name = format!("{family}/cases/{case}");
        for spelling in ["new", "old"] {
            let variant = Variant::new(family, &read_json(&format!("{name}.json"))[spelling]);
            compare(device, variant.build().unwrap(), &name, limit);
        }
    }
    if CONVERTED.contains(&family) {
        let model = open(&format!("converted/{family}.gguf"));
        compare(device, model, &format!("{family}/cases/default"), limit);
    }
}

/// A message with two images, on each family's folder and on llama.cpp's conversion of it.
fn images(device: &dyn Device, limit: Limit) {
    for family in SEEING {
        for model in [format!("vision/{family}"), format!("vision/{family}/gguf/model.gguf")] {
            compare(device, open(&model), &format!("vision/{family}/expected"), limit);
        }
    }
}

fn gguf(device: &dyn Device, limit: Limit, quantized_limit: Limit) {
    for (file, name, limit) in [
        ("llama-llama3-00001-of-00002", "llama/cases/llama3", limit),
        ("qwen3-yarn", "qwen3/cases/yarn", limit),
        ("llama-quantized", "gguf/llama-quantized", quantized_limit),
    ] {
        compare(device, open(&format!("gguf/{file}.gguf")), name, limit);
    }
}

fn mxfp4(device: &dyn Device, limit: Limit) {
    for name in ["gpt_oss_mxfp4", "converted/gpt_oss_mxfp4.gguf"] {
        compare(device, open(name), "gpt_oss_mxfp4/expected", limit);
    }
}

/// N-gram tables in quantized shards, quantized towers, and FP8 experts that are stored transposed.
fn quantized_with_images(device: &dyn Device, limit: Limit) {
    for name in ["qwen4_exp-fp8", "qwen4_exp-nvfp4", "qwen4_exp-mlx", "qwen3_vl_moe-fp8"] {
        let name = format!("quantized/{name}");
        compare(device, open(&name), &format!("{name}/expected"), limit);
    }
}

fn real_model(device: &dyn Device) {
    let checkpoint =
        Checkpoint::open("HuggingFaceTB/SmolLM2-135M-Instruct", |_| Ok(()), |_| {}).unwrap();
    compare(device, volano_models::build(&checkpoint).unwrap(), "smollm2", Limit::Rounded);
}

/// A test for each of these fixtures.
macro_rules! families {
    ($device:expr, $limit:ident, $(#[$attribute:meta])?;) => {};
    ($device:expr, $limit:ident, $(#[$attribute:meta])?; $family:ident $($rest:ident)*) => {
        #[test]
        $(#[$attribute])?
        fn $family() {
            family(&$device, stringify!($family), Limit::$limit);
        }

        families!($device, $limit, $(#[$attribute])?; $($rest)*);
    };
}

/// A test for each family, and for the files that are split or quantized.
macro_rules! on_device {
    ($device:expr, $limit:ident, $quantized_limit:ident $(, #[$attribute:meta])?) => {
        use super::*;

        families!($device, $limit, $(#[$attribute])?;
            llama mistral qwen2 qwen3 qwen3_moe qwen3_moe_partly_dense qwen3_5 qwen3_5_moe
            qwen3_next qwen4_exp gpt_oss gemma3 gemma4 gemma4_moe);

        #[test]
        $(#[$attribute])?
        fn with_images() {
            images(&$device, Limit::$limit);
        }

        #[test]
        $(#[$attribute])?
        fn quantized_qwen4_exp_and_qwen3_vl() {
            quantized_with_images(&$device, Limit::$quantized_limit);
        }

        #[test]
        $(#[$attribute])?
        fn qwen4_exp_with_the_prefix_cache_and_drafts() {
            crate::served::check(&$device, Limit::$limit);
        }

        #[test]
        $(#[$attribute])?
        fn gguf_files() {
            gguf(&$device, Limit::$limit, Limit::$quantized_limit);
        }

        #[test]
        $(#[$attribute])?
        fn gpt_oss_mxfp4() {
            mxfp4(&$device, Limit::$quantized_limit);
        }
    };
}

mod reference {
    on_device!(Reference, Exact, Exact);
}

mod cpu {
    use volano_cpu::Cpu;

    on_device!(Cpu::new(None), Rounded, Quantized);

    #[test]
    #[ignore = "needs a download"]
    fn smollm2() {
        real_model(&Cpu::new(None));
    }
}

mod cuda {
    use volano_cuda::Cuda;

    on_device!(Cuda::open(0).unwrap(), Rounded, Quantized, #[ignore = "needs a GPU"]);

    #[test]
    #[ignore = "needs a GPU and a download"]
    fn smollm2() {
        real_model(&Cuda::open(0).unwrap());
    }
}

mod wgpu {
    use std::sync::LazyLock;

    use volano_wgpu::Wgpu;

    /// Tests share a device, and so its pipelines.
    static DEVICE: LazyLock<Wgpu> = LazyLock::new(|| Wgpu::open().unwrap());

    on_device!(*DEVICE, Rounded, Quantized, #[ignore = "needs Metal or Vulkan"]);

    #[test]
    #[ignore = "needs Metal or Vulkan, and a download"]
    fn smollm2() {
        real_model(&*DEVICE);
    }
}
