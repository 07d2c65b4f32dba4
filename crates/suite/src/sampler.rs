//! The sampler against its definition, in a program whose logits are the vectors that it is given.

use std::sync::Arc;

use volano_program::{
    Ban, Capacity, Device, Kind, Mask, Outcome, Output, Sampling, Sequence, Token, TokenId,
    reference::Reference,
};

use crate::{
    ops::Chain,
    report::{Checked, Report, ensure, same},
    rig::{CAPACITY, Rig, embedded, endless, given},
    seeded::Seeded,
};

/// Few rows, because each is as wide as a vocabulary.
const NARROW: Capacity = Capacity { slots: 32, prompt_tokens: 32, outputs: 32, ..CAPACITY };

/// Allows for summing the softmax's denominator in f32, in any order.
const LOGPROB_TOLERANCE: f32 = 1e-3;

/// One way to sample.
struct Setting {
    name: String,
    sequence: Sequence,
    mask: Option<Vec<u32>>,
}

/// Every setting picks the same tokens as the reference does, and reports the same logprobs.
pub fn sampler(device: &dyn Device) {
    Report::run(device.name(), |report| {
        for (vocabulary, draws) in [(50, 64), (1003, 24), (150_000, 2)] {
            report.case(format!("vocabulary {vocabulary}"), |report| {
                let program = Chain::plain(vocabulary).select().program();
                let rigs = &mut [
                    Rig::load(device, &program, NARROW)?,
                    Rig::load(&Reference, &program, NARROW)?,
                ];
                let seeded = &mut Seeded::new(vocabulary as u64);
                let flat = seeded.floats(vocabulary, 0.3);
                let mut peaked = seeded.floats(vocabulary, 4.0);
                peaked[vocabulary - 1] = 13.0;
                let tied = seeded
                    .floats(vocabulary, 1.5)
                    .iter()
                    .map(|x| x.round().min(2.0) - 40.0)
                    .collect();
                for (name, logits) in [("flat", flat), ("peaked", peaked), ("tied", tied)] {
                    report.case(name, |report| compare_draws(rigs, logits.into(), draws, report));
                }
                report.case("score", |_| compare_scores(rigs, seeded));
                Ok(())
            });
        }
        Ok(())
    });
}

/// Over many seeds and positions, each token is drawn about as often as its probability says.
pub fn draws_follow_the_softmax(device: &dyn Device) {
    const VOCABULARY: usize = 50;
    const STEPS: usize = 250;
    const TEMPERATURE: f32 = 0.8;
    /// Chi-squared with 49 degrees of freedom passes this once in about 40,000 trials.
    const LIMIT: f32 = 100.0;
    Report::run(device.name(), |_| {
        let mut rig = Rig::load(device, &Chain::plain(VOCABULARY).select().program(), NARROW)?;
        let logits = Seeded::new(0).floats(VOCABULARY, 0.7);
        let mut seats = Vec::new();
        for seed in 0..NARROW.slots as u64 {
            let sampling = Sampling { temperature: TEMPERATURE, seed, ..Sampling::default() };
            seats.push(rig.admit(&Sequence { sampling, ..endless() }, STEPS)?);
        }
        let mut counts = [0_f32; VOCABULARY];
        for position in 0..STEPS {
            let input = embedded(given(Kind::Generated, position, &[0], Output::Sample), &*logits);
            let rows = seats.iter().map(|seat| seat.row(input.clone())).collect();
            for outcome in rig.step(rows, &[])? {
                outcome?.iter().for_each(|token| counts[token.id as usize] += 1.0);
            }
        }
        let masses = logits.iter().map(|logit| (logit / TEMPERATURE).exp());
        let draws_a_mass = (STEPS * seats.len()) as f32 / masses.clone().sum::<f32>();
        let expected = masses.map(|mass| mass * draws_a_mass);
        let chi_squared: f32 = expected.zip(counts).map(|(e, count)| (count - e).powi(2) / e).sum();
        ensure(chi_squared < LIMIT, || format!("chi-squared is {chi_squared} for {counts:?}"))
    });
}

/// Draws again and again from `logits`, with every setting side by side in one batch.
fn compare_draws(
    rigs: &mut [Rig; 2],
    logits: Arc<[f32]>,
    draws: usize,
    report: &mut Report,
) -> Checked {
    let settings = settings(&logits);
    let masks = settings.iter().enumerate().filter_map(|(row, setting)| {
        setting.mask.clone().map(|allowed| Mask { row, draft: 0, allowed })
    });
    let masks: Vec<Mask> = masks.collect();
    let [got, expected] = rigs.each_mut().map(|rig| -> Checked<Vec<Vec<Outcome>>> {
        rig.vacate();
        let seats = settings.iter().map(|setting| rig.admit(&setting.sequence, draws));
        let seats = seats.collect::<Checked<Vec<_>>>()?;
        let steps = (0..draws).map(|position| {
            let kind = if position == 0 { Kind::Prompt } else { Kind::Generated };
            let input = embedded(given(kind, position, &[0], Output::Sample), logits.clone());
            rig.step(seats.iter().map(|seat| seat.row(input.clone())).collect(), &masks)
        });
        steps.collect()
    });
    let (got, expected) = (got?, expected?);
    for (row, setting) in settings.iter().enumerate() {
        let reply = |steps: &[Vec<Outcome>]| -> Checked<Vec<Token>> {
            Ok(steps.iter().map(|step| step[row].clone()).collect::<Result<Vec<_>, _>>()?.concat())
        };
        report.case(&setting.name, |_| agree(&reply(&got)?, &reply(&expected)?));
    }
    Ok(())
}

/// Scores ignore the sampling settings, and take no part of the budget.
fn compare_scores(rigs: &mut [Rig; 2], seeded: &mut Seeded) -> Checked {
    const TOKENS: usize = 5;
    let vocabulary = rigs[0].vocabulary;
    let targets = seeded.tokens(TOKENS, vocabulary);
    let sequence = Sequence {
        sampling: Sampling { temperature: 0.5, top_k: 1, ..Sampling::default() },
        end_tokens: targets.clone(),
        budget: 1,
        alternatives: 3,
        ..Sequence::default()
    };
    let inputs = [(Kind::Prompt, 0), (Kind::Generated, TOKENS)].map(|(kind, position)| {
        let input = given(kind, position, &[0; TOKENS], Output::Score(targets.clone()));
        embedded(input, seeded.floats(TOKENS * vocabulary, 30.0))
    });
    let [got, expected] = rigs.each_mut().map(|rig| -> Checked<Vec<Token>> {
        rig.vacate();
        let seat = rig.admit(&sequence, 2 * TOKENS)?;
        let mut tokens = Vec::new();
        for input in inputs.clone() {
            tokens.extend(rig.step(vec![seat.row(input)], &[])?.remove(0)?);
        }
        Ok(tokens)
    });
    agree(&got?, &expected?)
}

/// The same ids, with logprobs that differ by rounding alone.
fn agree(got: &[Token], expected: &[Token]) -> Checked {
    let ids = |tokens: &[Token]| tokens.iter().map(|token| token.id).collect::<Vec<_>>();
    same("the reply", &ids(got), &ids(expected))?;
    let close = |a: f32, b: f32| (a - b).abs() <= LOGPROB_TOLERANCE;
    got.iter().zip(expected).try_for_each(|(got, expected)| {
        let mut pairs = got.alternatives.iter().zip(&expected.alternatives);
        let holds = close(got.logprob, expected.logprob)
            && got.alternatives.len() == expected.alternatives.len()
            && pairs.all(|(a, b)| a.0 == b.0 && close(a.1, b.1));
        ensure(holds, || format!("{got:?} should be {expected:?}"))
    })
}

fn settings(logits: &[f32]) -> Vec<Setting> {
    let cut_offs = [
        (0.0, 0, 1.0, 0.0),
        (1e-6, 40, 0.5, 0.1),
        (0.01, 0, 1.0, 0.0),
        (1.0, 0, 1.0, 0.0),
        (1.0, 1, 1.0, 0.0),
        (5.0, 3, 1.0, 0.0),
        (2.0, 40, 1.0, 0.0),
        (3.0, 5000, 1.0, 0.0),
        (1.0, u32::MAX, 1.0, 0.0),
        (1.0, 0, 0.0, 0.0),
        (1.5, 0, 0.31, 0.0),
        (0.7, 0, 0.93, 0.0),
        (0.6, 0, 1.0, 0.3),
        (1.0, 0, 1.0, 1.0),
        (4.0, 10, 0.53, 0.0),
        (0.8, 40, 0.93, 0.05),
    ];
    let cut = cut_offs.map(|(temperature, top_k, top_p, min_p)| Setting {
        name: format!("temperature {temperature}, top-k {top_k}, top-p {top_p}, min-p {min_p}"),
        sequence: Sequence {
            sampling: Sampling { temperature, top_k, top_p, min_p, ..Sampling::default() },
            ..endless()
        },
        mask: None,
    });
    let mut settings: Vec<_> = cut.into_iter().chain(token_settings(logits)).collect();
    for (index, Setting { sequence, .. }) in settings.iter_mut().enumerate() {
        sequence.sampling.seed = (index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        sequence.alternatives = [0, Sequence::MAX_ALTERNATIVES, 1, 0, 5][index % 5];
    }
    settings
}

/// Settings that single out tokens. They aim at the likeliest, so that ignoring them shows.
fn token_settings(logits: &[f32]) -> Vec<Setting> {
    let mut ranked: Vec<TokenId> = (0..logits.len() as TokenId).collect();
    ranked.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
    let half = ranked.len() / 2;
    let ban = |rank: usize, after: Option<usize>| Ban {
        token: ranked[rank],
        after: after.map(|rank| ranked[rank]),
    };
    let mut mask = Seeded::new(0).mask(logits.len());
    mask[ranked[0] as usize / 32] &= !(1 << (ranked[0] % 32));
    let lowered = ranked.iter().take(half.min(Sequence::MAX_BIASES - 1)).map(|&id| (id, -7.3));
    let biases: Vec<_> = lowered.chain([(ranked[half], 2.1)]).collect();
    let resumed = vec![ranked[0], ranked[2], ranked[0], ranked[0], ranked[3]];

    let mut settings = Vec::new();
    let mut add = |name: &str, mask: Option<&[u32]>, change: &dyn Fn(&mut Sequence)| {
        let mut sequence = Sequence { prompt: ranked[..2].to_vec(), ..endless() };
        sequence.sampling.temperature = 0.0;
        change(&mut sequence);
        settings.push(Setting { name: name.to_owned(), sequence, mask: mask.map(<[u32]>::to_vec) });
    };
    add("repetition penalty", None, &|s| s.sampling.repetition_penalty = 1.7);
    add("frequency penalty", None, &|s| s.sampling.frequency_penalty = 0.37);
    add("presence penalty", None, &|s| s.sampling.presence_penalty = 3.1);
    add("resumed reply", None, &|s| {
        (s.reply, s.sampling.frequency_penalty, s.sampling.presence_penalty) =
            (resumed.clone(), 0.83, -0.9);
    });
    add("logit bias", None, &|s| s.sampling.logit_bias = biases.clone());
    add("most bans", None, &|s| {
        s.bans = (0..half.min(Sequence::MAX_BANS)).map(|rank| ban(rank, None)).collect();
    });
    add("bans that start later", None, &|s| {
        s.bans = vec![ban(0, Some(1)), ban(1, Some(0)), ban(0, Some(0))]
    });
    add("ban after a resumed token", None, &|s| {
        (s.reply, s.bans) = (resumed.clone(), vec![ban(0, Some(3))]);
    });
    add("mask", Some(&mask), &|_| {});
    add("short mask", Some(&[0x8000_0106]), &|s| {
        (s.sampling.temperature, s.sampling.top_k) = (9.0, 40)
    });
    add("everything", Some(&mask), &|s| {
        (s.reply, s.bans) = (resumed.clone(), vec![ban(4, None), ban(5, Some(2))]);
        s.sampling = Sampling {
            repetition_penalty: 1.3,
            frequency_penalty: 0.21,
            presence_penalty: 0.43,
            logit_bias: vec![(ranked[1], 2.3), (ranked[2], 3.7), (ranked[4], 50.0)],
            temperature: 1.3,
            top_k: 12,
            top_p: 0.87,
            min_p: 0.02,
            seed: 0,
        };
    });
    settings
}
