//! Qwen's draft head against one that is built from transformers' layers. A wrong head would change
//! no reply, so nothing else would show it.

use std::fs;

use safetensors::SafeTensors;
use volano_cpu::Cpu;
use volano_cuda::Cuda;
use volano_program::reference::Reference;
use volano_program::{
    Backend, Capacity, Device, Drafter, Embedding, Given, Input, Kind, Mask, Output, PageId,
    Program, Row, Sampling, Sequence, SlotId, Step, TokenId,
};
use volano_wgpu::Wgpu;

use crate::fixture::{fixture, open};

/// The drafts that are recorded at each position.
const DEPTH: usize = 3;

/// A text, and at each of its positions what the head reads, its logits and its greedy drafts.
struct Expected {
    tokens: Vec<TokenId>,
    hidden: Vec<f32>,
    logits: Vec<f32>,
    drafts: Vec<TokenId>,
}

impl Expected {
    fn read(family: &str) -> Self {
        let bytes = fs::read(fixture(family).join("cases/head.safetensors")).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let words = |name| file.tensor(name).unwrap().data().as_chunks::<4>().0.iter().copied();
        let [tokens, drafts] =
            ["tokens", "drafts"].map(|name| words(name).map(u32::from_le_bytes).collect());
        let [hidden, logits] =
            ["hidden", "logits"].map(|name| words(name).map(f32::from_le_bytes).collect());
        Self { tokens, hidden, logits, drafts }
    }

    /// The median error in a logit of the head alone, since a few tokens' experts are nearly tied.
    fn logit_error(&self, device: &dyn Device, head: &Program) -> f32 {
        let embeddings = vec![Embedding { start: 0, vectors: self.hidden.clone().into() }];
        let (tokens, output) = (self.tokens.clone(), Output::Score(self.tokens.clone()));
        let given = Given { kind: Kind::Prompt, position: 0, tokens, embeddings, output };
        let mut backend = start(device, head, Input::Given(given));
        let logits = backend.logits().unwrap();
        assert_eq!(logits.len(), self.logits.len());
        let mut errors: Vec<_> =
            logits.iter().zip(&self.logits).map(|(ours, theirs)| (ours - theirs).abs()).collect();
        errors.sort_by(f32::total_cmp);
        errors[errors.len() / 2]
    }

    /// The share of rows whose drafts are all as recorded, when masks force the text on the model.
    fn agreement(&self, device: &dyn Device, program: &Program) -> f32 {
        let force = |position: usize, count| {
            let mask =
                |(draft, &token): (usize, &TokenId)| Mask { row: 0, draft, allowed: only(token) };
            self.tokens[position..][..count].iter().enumerate().map(mask).collect::<Vec<_>>()
        };
        let (mut position, output) = (10, Output::Sample);
        let tokens = self.tokens[..position].to_vec();
        let given = Given { kind: Kind::Prompt, position: 0, tokens, embeddings: vec![], output };
        let mut backend = start(device, program, Input::Given(given));
        backend.sample(&force(position, 1)).unwrap();
        backend.receive().unwrap();
        let (mut rows, mut agreed) = (0.0, 0.0);
        while position + DEPTH + 1 < self.tokens.len() {
            backend.forward(&step(Input::Drafted { count: DEPTH })).unwrap();
            let expected = &self.drafts[position * DEPTH..][..DEPTH];
            agreed += f32::from(backend.drafts(0).unwrap() == expected);
            rows += 1.0;
            backend.sample(&force(position + 1, DEPTH + 1)).unwrap();
            position += backend.receive().unwrap().remove(0).unwrap().len();
        }
        agreed / rows
    }
}

/// The mask that allows one token.
pub fn only(token: TokenId) -> Vec<u32> {
    [vec![0; token as usize / 32], vec![1 << (token % 32)]].concat()
}

fn step(input: Input) -> Step {
    let pages = vec![PageId(1), PageId(0)];
    Step {
        rows: vec![Row {
            slot: SlotId(1),
            pages,
            window_pages: Vec::new(),
            input,
            coordinates: Default::default(),
        }],
    }
}

/// Loads `program`, and queues the first forward pass of a greedy sequence.
fn start(device: &dyn Device, program: &Program, input: Input) -> Box<dyn Backend> {
    let capacity = Capacity { slots: 2, pages: 2, ..Reference.preferred_capacity() };
    let mut backend = device.load(program, &capacity, &|_| {}).unwrap();
    let sampling = Sampling { temperature: 0.0, ..Sampling::default() };
    backend.admit(SlotId(1), &Sequence { sampling, budget: 1000, ..Sequence::default() }).unwrap();
    backend.forward(&step(input)).unwrap();
    backend
}

fn check(device: &dyn Device, most_error: f32, least_agreement: f32) {
    for family in ["qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen4_exp"] {
        let expected = Expected::read(family);
        for name in [family, &format!("converted/{family}.gguf")] {
            let model = open(name);
            let head = model.draft_head.unwrap().unwrap();
            let error = expected.logit_error(device, &head);
            let program = model.program.with_drafter(Drafter::Head(head.into()));
            let agreement = expected.agreement(device, &program);
            let report = format!("{name}: logits err by {error:.1e}, drafts agree in {agreement}");
            println!("{report}");
            assert!(error <= most_error && agreement >= least_agreement, "{report}");
        }
    }
}

#[test]
fn on_the_reference() {
    check(&Reference, 1e-4, 1.0);
}

/// Rounding flips the choice between a few close tokens.
#[test]
fn on_the_cpu() {
    check(&Cpu::new(None), 2e-2, 0.75);
}

#[test]
#[ignore = "needs a GPU"]
fn on_the_gpu() {
    check(&Cuda::open(0).unwrap(), 2e-2, 0.75);
}

#[test]
#[ignore = "needs Metal or Vulkan"]
fn on_wgpu() {
    check(&Wgpu::open().unwrap(), 2e-2, 0.75);
}
