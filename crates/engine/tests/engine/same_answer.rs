//! The same request gets the same tokens and logprobs, to the bit, however it is scheduled and
//! whatever is cached.

use std::sync::LazyLock;

use volano_cpu::Cpu;
use volano_cuda::Cuda;
use volano_engine::Request;
use volano_program::{
    Ban, Capacity, Device, Encoding, Grouped, Program, Sampling, Token, TokenId,
    reference::Reference,
};
use volano_suite::Decoder;
use volano_wgpu::Wgpu;

use crate::constraints::Grammar;
use crate::rig::{Answer, ROOMY, Rig, request, tokens};

/// Greedy and sampled requests that end on either side of page boundaries.
fn requests() -> Vec<Request> {
    let plain = Sampling::default;
    let samplings = [
        Sampling { temperature: 0.0, ..plain() },
        plain(),
        Sampling { temperature: 0.8, top_k: 40, top_p: 0.9, min_p: 0.01, ..plain() },
        Sampling { repetition_penalty: 1.3, frequency_penalty: 0.4, ..plain() },
        Sampling { temperature: 0.0, presence_penalty: 2.0, logit_bias: vec![(7, 3.0)], ..plain() },
        plain(),
    ];
    let lengths = [(40, 100), (1, 70), (63, 70), (64, 66), (130, 20), (70, 80)];
    let mut requests: Vec<_> = (0..)
        .zip(lengths.into_iter().zip(samplings))
        .map(|(seed, ((prompt, reply), sampling))| Request {
            sampling: Sampling { seed, ..sampling },
            alternatives: seed as usize % 3,
            prompt_logprobs: seed % 2 == 1,
            ..request(seed, prompt, reply)
        })
        .collect();
    requests[2].constraint = Some(Grammar::boxed(70));
    requests[4].bans = vec![Ban { token: 7, after: Some(7) }];
    requests[5].end_tokens = (0..8).collect();
    requests
}

fn bits(answer: &Answer) -> Vec<(u32, u32)> {
    let pairs = |token: &Token| [vec![(token.id, token.logprob)], token.alternatives.clone()];
    let pairs = answer.scores.iter().chain(&answer.tokens).flat_map(pairs).flatten();
    pairs.map(|(id, logprob)| (id, logprob.to_bits())).collect()
}

#[track_caller]
pub fn assert_same(answers: &[Answer], expected: &[Answer], name: &str) {
    for (index, (answer, expected)) in answers.iter().zip(expected).enumerate() {
        assert_eq!(bits(answer), bits(expected), "request {index}, {name}");
        assert_eq!(answer.finish().reason, expected.finish().reason);
    }
}

const ALONE: Capacity = Capacity { slots: 1, queued_steps: 1, ..ROOMY };

fn check_schedules(device: &dyn Device, program: &Program) {
    let requests = requests();
    let expected = Rig::new(device, program, ALONE).answers(&requests, 0);
    assert_eq!(expected[0].tokens.len(), 100);
    assert_eq!(expected[3].scores.len(), 63);

    let least = |tokens: usize| tokens.max(program.prompt_alignment());
    let chunks = |tokens| Capacity { prompt_tokens: least(tokens), ..ROOMY };
    let short_of_pages = |pages| Capacity { pages, context: 192, ..ROOMY };
    let schedules = [
        ("alone, queued ahead", Capacity { queued_steps: 4, ..ALONE }, 0),
        ("together", Capacity { queued_steps: 1, ..ROOMY }, 0),
        ("together, queued ahead", ROOMY, 0),
        ("joining one by one", ROOMY, 9),
        ("taking turns at two slots", Capacity { slots: 2, outputs: least(2), ..ROOMY }, 1),
        ("in chunks of 1", chunks(1), 0),
        ("in chunks of 7", chunks(7), 3),
        ("in chunks of 100", Capacity { outputs: least(9), ..chunks(100) }, 0),
        ("pre-empted", short_of_pages(3), 0),
        ("pre-empted, replayed in chunks", Capacity { outputs: least(8), ..short_of_pages(4) }, 2),
    ];
    for (name, capacity, gap) in schedules {
        let answers = Rig::new(device, program, capacity).answers(&requests, gap);
        assert_same(&answers, &expected, name);
        let preempted = answers.iter().any(|answer| answer.finish().preemptions > 0);
        assert_eq!(preempted, name.starts_with("pre-empted"), "{name}");
    }
}

/// Requests that repeat a prompt, part from it, and go on from its reply.
fn check_caches(device: &dyn Device, program: &Program) {
    let first = Request { fork: Some(70), ..request(0, 140, 60) };
    let cold = |request: &Request| Rig::new(device, program, ALONE).answer(request);
    let mut expected = vec![cold(&first)];
    let after =
        |seed, prompt: &[&[TokenId]]| Request { prompt: prompt.concat(), ..request(seed, 0, 8) };
    let requests = [
        first.clone(),
        after(1, &[&first.prompt]),
        after(2, &[&first.prompt[..70], &tokens(2, 70)]),
        after(3, &[&tokens(3, 130)]),
        after(4, &[&first.prompt, &expected[0].ids(), &tokens(4, 9)]),
        Request { prompt_logprobs: true, ..after(5, &[&first.prompt]) },
    ];
    expected.extend(requests[1..].iter().map(cold));

    let mut warm = Rig::new(device, program, ROOMY);
    let answers: Vec<_> = requests.iter().map(|request| warm.answer(request)).collect();
    assert_same(&answers, &expected, "one after another");
    let cached = |index: usize| answers[index].finish().cached_tokens;
    assert!([1, 2, 3].map(cached) == [128, 64, 0] && cached(4) >= 128);
    assert_same(&warm.answers(&requests, 0), &expected, "warm");
    assert_same(&Rig::new(device, program, ROOMY).answers(&requests, 0), &expected, "in a burst");
    let thrashing = Capacity { pages: 5, window_pages: 4, snapshots: 1, ..ROOMY };
    assert_same(
        &Rig::new(device, program, thrashing).answers(&requests, 2),
        &expected,
        "thrashing",
    );
}

fn check(device: &dyn Device, decoder: Decoder) {
    check_schedules(device, &decoder.program());
    check_caches(device, &decoder.program());
}

/// Integer weights take other kernels than floats do. No layer of this model sees everything.
fn quantized() -> Decoder {
    let encoding = Encoding::Grouped(Grouped::two_level_affine(4));
    let wide =
        Decoder { width: 256, heads: 4, kv_heads: 2, feed_forward: 512, ..Decoder::default() };
    Decoder { encoding, window: Some(80), qk_norms: true, biases: true, ..wide }
}

/// Tests share a device, and so its pipelines.
pub static WGPU: LazyLock<Wgpu> = LazyLock::new(|| Wgpu::open().unwrap());

/// A test on each device for each model.
macro_rules! on_each_device {
    ($($name:ident: $decoder:expr,)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn on_the_reference() {
                check(&Reference, $decoder);
            }

            #[test]
            fn on_the_cpu() {
                check(&Cpu::new(None), $decoder);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn on_the_gpu() {
                check(&Cuda::open(0).unwrap(), $decoder);
            }

            #[test]
            #[ignore = "needs Metal or Vulkan"]
            fn on_wgpu() {
                check(&*WGPU, $decoder);
            }
        }
    )*};
}

on_each_device! {
    dense: Decoder::default(),
    sparse: Decoder::sparse(),
    hybrid: Decoder::hybrid(),
    windowed: Decoder::windowed(),
}

#[test]
fn quantized_on_the_cpu() {
    check(&Cpu::new(None), quantized());
}

#[test]
#[ignore = "needs a GPU"]
fn quantized_on_the_gpu() {
    check(&Cuda::open(0).unwrap(), quantized());
}

#[test]
#[ignore = "needs Metal or Vulkan"]
fn quantized_on_wgpu() {
    check(&*WGPU, quantized());
}
