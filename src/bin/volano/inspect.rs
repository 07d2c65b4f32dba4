//! `volano inspect`: what a model is and how it would run.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
    io::{self, Write},
    path::Path,
};

use bytesize::ByteSize;
use volano::{CheckpointError, Error, FileFormat, Opened, Plan, PlanError, RandomFormat};
use volano_program::{Capacity, Op};

use crate::{Failure, loading::Loading};

#[derive(clap::Args)]
pub struct Inspect {
    #[command(flatten)]
    loading: Loading,
    /// Describe it with weights in this format, such as q4_k. MODEL needs only a config
    #[arg(long, value_name = "FORMAT")]
    random_weights: Option<RandomFormat>,
}

impl Inspect {
    pub fn execute(self) -> Result<(), Failure> {
        let model = self.open()?;
        let out = &mut io::stdout().lock();
        write_model(out, &model)?;
        write_ops(out, model.program().ops())?;
        writeln!(out, "\nPlan for {}", model.device())?;
        match model.plan() {
            Err(Error::Plan(PlanError::ModelTooLarge { weights, working, budget, .. })) => {
                let (total, budget) = (ByteSize(weights.saturating_add(working)), ByteSize(budget));
                writeln!(out, "  weights     {}", ByteSize(weights))?;
                writeln!(out, "  working     at least {} of scratch and cache", ByteSize(working))?;
                writeln!(
                    out,
                    "  total       at least {total}, which does not fit a budget of {budget}"
                )?;
            }
            plan => write_plan(out, &plan?)?,
        }
        Ok(())
    }

    /// A config without weights is described as its own weights would be.
    fn open(&self) -> Result<Opened, Error> {
        let random = || self.loading.builder().open_random(self.random_weights.clone());
        let path = Path::new(&self.loading.model);
        if self.random_weights.is_some() || path.extension().is_some_and(|end| end == "json") {
            return random();
        }
        match self.loading.builder().open() {
            Err(Error::Checkpoint(CheckpointError::NoWeights { .. }))
                if path.join("config.json").exists() =>
            {
                random()
            }
            opened => opened,
        }
    }
}

fn write_model(out: &mut impl Write, model: &Opened) -> io::Result<()> {
    let (checkpoint, ops) = (model.checkpoint(), model.program().ops());
    let mut seen = HashSet::new();
    let mut formats = BTreeMap::<String, usize>::new();
    for matrix in ops.iter().flat_map(Op::matrices).filter(|m| seen.insert(m.identity())) {
        *formats.entry(matrix.encoding.to_string()).or_default() += matrix.rows * matrix.columns;
    }
    let in_matrices: usize = formats.values().sum();
    let mut formats = Vec::from_iter(formats);
    formats.sort_by_key(|&(_, count)| Reverse(count));
    let share = |(name, count)| format!("{name} {:.1}%", 100.0 * count as f64 / in_matrices as f64);
    let formats = formats.into_iter().map(share).collect::<Vec<_>>().join(", ");
    let container = match (checkpoint.random_weights(), checkpoint.format()) {
        (Some(random), _) => &format!("config alone, as {}", random.format()),
        (None, FileFormat::Safetensors) => "safetensors",
        (None, FileFormat::Gguf) => "GGUF",
    };
    let has_towers =
        ["vision_config", "audio_config"].iter().any(|key| checkpoint.config().raw(key).is_some());
    let scope = if has_towers { " in the text model; other towers are not counted" } else { "" };

    writeln!(out, "Model")?;
    writeln!(out, "  files       {} ({container})", checkpoint.path().display())?;
    writeln!(out, "  family      {}", model.family())?;
    writeln!(out, "  parameters  {}{scope}", indicatif::HumanCount(model.parameters() as u64))?;
    writeln!(out, "  formats     {formats}")?;
    for sentence in checkpoint.random_weights().iter().flat_map(|random| random.substitutions()) {
        writeln!(out, "              {sentence}")?;
    }
    writeln!(out, "  drafts      {}", model.speculation())?;
    writeln!(out, "  vocabulary  {} tokens", model.program().vocabulary())?;
    writeln!(out, "  context     {} tokens at most", model.longest_context())
}

/// Lists the ops, and layers that are alike only once.
fn write_ops(out: &mut impl Write, ops: &[Op]) -> io::Result<()> {
    let select = ops.iter().position(|op| matches!(op, Op::Select(_))).unwrap_or(ops.len());
    let starts_layer = |&index: &usize| {
        let after_permute = index > 0 && matches!(ops[index - 1], Op::Permute(_));
        match ops[index..] {
            [Op::Permute(_), _, Op::Attention(_) | Op::DeltaNet(_), ..] => true,
            [_, Op::Attention(_) | Op::DeltaNet(_), ..] => !after_permute,
            _ => false,
        }
    };
    // With several residual streams, a layer starts with the ops that blend them.
    let with_blending = |index: usize| match ops[..index] {
        [.., Op::Blend(_)] => {
            let writes_streams = |op: &Op| matches!(op, Op::Spread(_) | Op::Permute(_));
            ops[..index].iter().rposition(writes_streams).map_or(index, |last| last + 1)
        }
        _ => index,
    };
    let bounds: Vec<_> =
        (0..select).filter(starts_layer).map(with_blending).chain([select]).collect();
    let mut kinds: Vec<(String, Vec<usize>)> = Vec::new();
    for (index, layer) in bounds.windows(2).enumerate() {
        let lines: String =
            ops[layer[0]..layer[1]].iter().map(|op| format!("    {op}\n")).collect();
        match kinds.iter_mut().find(|kind| kind.0 == lines) {
            Some((_, layers)) => layers.push(index),
            None => kinds.push((lines, vec![index])),
        }
    }
    writeln!(out, "\nOps")?;
    ops[..bounds[0]].iter().try_for_each(|op| writeln!(out, "  {op}"))?;
    for (lines, layers) in kinds {
        let plural = if layers.len() == 1 { "" } else { "s" };
        write!(out, "  layer{plural} {}\n{lines}", ranges(&layers))?;
    }
    ops[select..].iter().try_for_each(|op| writeln!(out, "  {op}"))
}

/// Writes ascending numbers as in `0-3, 6, 9`.
fn ranges(numbers: &[usize]) -> String {
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(", ")
}

fn write_plan(out: &mut impl Write, plan: &Plan) -> io::Result<()> {
    let Capacity { slots, context, prompt_tokens, .. } = plan.capacity;
    let (total, budget) = (ByteSize(plan.total_bytes()), ByteSize(plan.budget));
    writeln!(out, "  weights     {}", ByteSize(plan.footprint.weights))?;
    if plan.tower > 0 {
        writeln!(out, "  tower       {}", ByteSize(plan.tower))?;
    }
    if let Some(slots) = plan.capacity.experts {
        let ([device, host], count) =
            (plan.expert_bytes().map(ByteSize), plan.footprint.experts.count);
        writeln!(out, "  experts     {device}, for {} of {count} at a time", slots.device)?;
        if slots.host > 0 {
            writeln!(out, "              behind them {host} of host memory, for {}", slots.host)?;
        }
        if slots.device.max(slots.host) < count {
            writeln!(out, "              the rest are read from the files as they are chosen")?;
        }
    }
    writeln!(out, "  scratch     {}", ByteSize(plan.footprint.scratch))?;
    let (cache, tokens) = (ByteSize(plan.cache_bytes()), plan.cache_tokens());
    writeln!(out, "  cache       {cache}, for {tokens} tokens")?;
    writeln!(out, "  total       {total} of a budget of {budget}")?;
    writeln!(out, "  context     {context} tokens")?;
    writeln!(out, "  a step      up to {slots} sequences and {prompt_tokens} prompt tokens")?;
    writeln!(out, "  launches    {} a token", plan.footprint.launches)
}
