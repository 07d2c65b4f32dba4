//! The same request gets the same tokens and logprobs, to the bit, however it is scheduled.

use volano_cpu::Cpu;
use volano_cuda::Cuda;
use volano_engine::Request;
use volano_program::{
    Ban, Capacity, Device, Encoding, IntegerEncoding, Program, Sampling, Token,
    reference::Reference,
};
use volano_suite::Decoder;

use crate::rig::{Answer, ROOMY, Rig, request};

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
    requests[4].bans = vec![Ban { token: 7, after: Some(7) }];
    requests[5].end_tokens = (0..8).collect();
    requests
}

fn bits(answer: &Answer) -> Vec<(u32, u32)> {
    let pairs = |token: &Token| [vec![(token.id, token.logprob)], token.alternatives.clone()];
    let pairs = answer.scores.iter().chain(&answer.tokens).flat_map(pairs).flatten();
    pairs.map(|(id, logprob)| (id, logprob.to_bits())).collect()
}

fn check(device: &dyn Device, program: &Program) {
    let requests = requests();
    let mut alone = Rig::new(device, program, Capacity { slots: 1, queued_steps: 1, ..ROOMY });
    let expected: Vec<_> = requests.iter().map(|request| alone.answer(request)).collect();
    assert_eq!(expected[0].tokens.len(), 100);
    assert_eq!(expected[3].scores.len(), 63);

    let short_of_pages = |pages| Capacity { pages, context: 192, ..ROOMY };
    let schedules = [
        ("alone, queued ahead", Capacity { slots: 1, queued_steps: 4, ..ROOMY }, 0),
        ("together", Capacity { queued_steps: 1, ..ROOMY }, 0),
        ("together, queued ahead", ROOMY, 0),
        ("joining one by one", ROOMY, 9),
        ("taking turns at two slots", Capacity { slots: 2, outputs: 2, ..ROOMY }, 1),
        ("in chunks of 1", Capacity { prompt_tokens: 1, ..ROOMY }, 0),
        ("in chunks of 7", Capacity { prompt_tokens: 7, ..ROOMY }, 3),
        ("in chunks of 100", Capacity { prompt_tokens: 100, outputs: 9, ..ROOMY }, 0),
        ("pre-empted", short_of_pages(3), 0),
        ("pre-empted, replayed in chunks", Capacity { outputs: 8, ..short_of_pages(4) }, 2),
    ];
    for (name, capacity, gap) in schedules {
        let answers = Rig::new(device, program, capacity).answers(&requests, gap);
        for (index, (answer, expected)) in answers.iter().zip(&expected).enumerate() {
            assert_eq!(bits(answer), bits(expected), "request {index}, {name}");
            assert_eq!(answer.finish().reason, expected.finish().reason);
        }
        let preempted = answers.iter().any(|answer| answer.finish().preemptions > 0);
        assert_eq!(preempted, name.starts_with("pre-empted"), "{name}");
    }
}

#[test]
fn on_the_reference() {
    check(&Reference, &Decoder::default().program());
}

#[test]
fn on_the_cpu() {
    check(&Cpu::new(None), &Decoder::default().program());
    check(&Cpu::new(None), &quantized());
}

#[test]
#[ignore = "needs a GPU"]
fn on_the_gpu() {
    let gpu = Cuda::open(0).unwrap();
    check(&gpu, &Decoder::default().program());
    check(&gpu, &quantized());
}

/// Integer weights take other kernels than floats do, and a window another path through attention.
fn quantized() -> Program {
    let encoding = Encoding::Integer(IntegerEncoding::two_level_affine(4));
    let wide =
        Decoder { width: 256, heads: 4, kv_heads: 2, feed_forward: 512, ..Decoder::default() };
    Decoder { encoding, window: Some(80), qk_norms: true, biases: true, ..wide }.program()
}
